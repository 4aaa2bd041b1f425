import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lookalike
from lookalike.metrics.intervals import mean_of, share
from lookalike.metrics.overlap import overlap_metrics
from lookalike.metrics.predictions import Ranking
from lookalike.metrics.probes import predictability
from lookalike.metrics.retrieval import Embedded


def hits(right, count):
    return share(np.arange(count) < right, np.arange(count))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.floats(0, 1), st.integers(1, 5))
def test_a_share_has_wilsons_interval_however_many_copies_each_case_has(count, rate, copies):
    right = round(rate * count)
    found = share(np.repeat(np.arange(count) < right, copies), np.repeat(np.arange(count), copies))
    assert (found.low, found.high) == pytest.approx(stats.binomtest(right, count).proportion_ci(method="wilson"))


def test_two_right_of_two_is_far_from_certain():
    labels = np.array([0] * 30 + [1] * 2)
    metrics = lookalike.score(np.eye(2)[labels], labels)
    assert metrics["per_class"]["1"]["intervals"]["recall_at_1"] == pytest.approx([0.342, 1], abs=1e-3)
    assert max(low for low, _ in metrics["intervals"].values()) < 0.9
    assert metrics["intervals"]["balanced_recall_at_1"][0] < 0.7
    assert overlap_metrics([1.0, 1.0], np.arange(2))["intervals"]["dice"][0] < 0.35
    assert Ranking(np.arange(32), labels == 1).estimate(np.arange(32)).low < 0.55


def test_a_difference_is_newcombes():
    gap = hits(56, 70) - hits(48, 80)
    (a, b), (c, d) = (stats.binomtest(*one).proportion_ci(method="wilson") for one in ((56, 70), (48, 80)))
    assert (gap.low, gap.high) == pytest.approx((0.2 - np.hypot(0.8 - a, d - 0.6), 0.2 + np.hypot(b - 0.8, 0.6 - c)))


def test_intervals_hold_the_truth_as_often_as_they_say():
    rng, held, area = np.random.default_rng(0), [], stats.norm.cdf(1.5 / np.sqrt(2))
    for _ in range(600):
        groups = np.repeat(np.arange(60), rng.integers(1, 6, 60))
        noise = 0.8 * rng.normal(size=60)[groups] + 0.6 * rng.normal(size=len(groups))
        is_rare = groups < 8
        right = noise < stats.norm.ppf(np.where(is_rare, 0.7, 0.95))
        each = [share(right[own], groups[own]) for own in (is_rare, ~is_rare)]
        found = *each, mean_of(each), Ranking(noise + 1.5 * is_rare, is_rare).estimate(groups)
        held.append([one.low <= truth <= one.high for one, truth in zip(found, (0.7, 0.95, 0.825, area), strict=True)])
    assert np.mean(held, axis=0).min() > 0.91
    assert np.mean(held) < 0.985


def sites(seed, signature):
    """The site goes with the class, which the embedding shows plainly."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=200)
    site = (rng.random(200) < np.where(labels, 0.8, 0.2)).astype(int)
    vectors = rng.normal(size=(200, 8)) + np.c_[6 * labels, signature * site, np.zeros((200, 6))]
    return predictability(Embedded(vectors, labels, np.arange(200)), site)


def test_a_column_is_told_only_by_what_the_class_does_not_tell():
    assert sites(0, signature=2).low > 0.75
    unrelated = [sites(seed, signature=0) for seed in range(30)]
    assert np.mean([one.value for one in unrelated]) == pytest.approx(0.5, abs=0.04)
    assert sum(one.low > 0.5 for one in unrelated) <= 2
    labels = np.arange(200) % 2
    assert predictability(Embedded(np.eye(2)[labels], labels, np.arange(200)), labels) is None
