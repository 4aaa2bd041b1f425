"""Thresholds, the rates at them, and the test for a shifted set, against independent references and in simulations."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit, ndtr

from lookalike.inference.whitening import whitening_of
from lookalike.metrics.shift import Reference
from lookalike.metrics.thresholds import rates, threshold_for_sensitivity, threshold_for_specificity


def patients(rng, count, size, correlation, features=()):
    """Standard normal values in groups of `size` on average, and each value's group."""
    groups = np.repeat(np.arange(count), 1 + rng.poisson(size - 1, count))
    shared, own = rng.normal(size=(count, *features))[groups], rng.normal(size=(len(groups), *features))
    return np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own, groups


def mean_sensitivity(count, size, correlation, repeats, choose=threshold_for_sensitivity):
    rng = np.random.default_rng(0)
    samples = (patients(rng, count, size, correlation) for _ in range(repeats))
    return np.mean([ndtr(-logit(choose(expit(logits), groups, 0.9)[0])) for logits, groups in samples])


def coverage(count, size, correlation, repeats):
    """How often each interval holds its true value, where 30% of the patients are positive, with 1.5 more in score."""
    rng, threshold = np.random.default_rng(0), 1.5 + stats.norm.ppf(0.1)
    specificity = ndtr(threshold)
    true = {"sensitivity": 0.9, "specificity": specificity, "ppv": 0.27 / (0.27 + 0.7 * (1 - specificity))}
    true["npv"] = 0.7 * specificity / (0.7 * specificity + 0.03)
    held = {name: [] for name in true}
    for _ in range(repeats):
        noise, groups = patients(rng, count, size, correlation)
        has = (rng.random(count) < 0.3)[groups]
        for name, estimate in rates(noise + 1.5 * has >= threshold, has, ~has, groups).items():
            held[name].append(estimate.low <= true[name] <= estimate.high)
    return {name: np.mean(values) for name, values in held.items()}


def test_without_groups_the_thresholds_are_weibulls_quantiles():
    logits, groups = np.random.default_rng(0).normal(size=57), np.arange(57)
    for choose, quantile in ((threshold_for_sensitivity, 0.1), (threshold_for_specificity, 0.9)):
        threshold, is_extrapolated = choose(expit(logits), groups, 0.9)
        assert logit(threshold) == pytest.approx(np.quantile(logits, quantile, method="weibull"))
        assert not is_extrapolated


def test_too_few_patients_get_students_prediction_bound():
    logits = np.array([0.3, 1.0, 1.4, 2.2])
    bound = logits.mean() + stats.t.ppf(0.05, 3) * logits.std(ddof=1) * np.sqrt(1 + 1 / 4)
    assert threshold_for_sensitivity(expit(logits), np.arange(4), 0.95) == (pytest.approx(expit(bound)), True)


@pytest.mark.parametrize("score", [0.0, 1e-20, 0.3, 1 - 1e-9])
@pytest.mark.parametrize("count", [4, 40])
def test_tied_scores_fall_on_the_side_that_reaches_the_goal(score, count):
    scores, groups = np.full(count, score), np.arange(count)
    assert threshold_for_sensitivity(scores, groups, 0.9)[0] <= score
    assert threshold_for_specificity(scores, groups, 0.9)[0] > score


@pytest.mark.parametrize(("count", "size", "correlation"), [(6, 1, 0), (12, 8, 0.9), (20, 4, 0.5), (50, 20, 0.2)])
def test_the_threshold_reaches_its_sensitivity_on_average(count, size, correlation):
    assert 0.892 < mean_sensitivity(count, size, correlation, 500) < 0.92


def test_a_threshold_that_ignores_the_groups_falls_short():
    def ungrouped(scores, groups, level):
        return threshold_for_sensitivity(scores, np.arange(len(scores)), level)

    assert mean_sensitivity(12, 8, 0.9, 500, ungrouped) < 0.885


def test_the_intervals_cover_in_grouped_data():
    assert all(0.93 <= held <= 0.97 for held in coverage(300, 4, 0.5, 1200).values())


def test_without_groups_the_rates_have_wilsons_intervals():
    called, has = np.random.default_rng(0).random((2, 200)) < [[0.5], [0.3]]
    (tn, fp), (fn, tp) = stats.contingency.crosstab(has, called).count
    counts = {"sensitivity": (tp, fn), "specificity": (tn, fp), "ppv": (tp, fp), "npv": (tn, fn)}
    for name, estimate in rates(called, has, ~has, np.arange(200)).items():
        test = stats.binomtest(counts[name][0], sum(counts[name]))
        assert (estimate.value, estimate.low, estimate.high) == pytest.approx(
            (test.statistic, *test.proportion_ci(method="wilson"))
        )


def shift_tests(repeats, shift=0.0, mix=0.3, grouped=True, new=(25, 8), training=(150, 4)):
    """Compare new patients with training patients in 40 features, of which the class moves one by 3."""
    rng = np.random.default_rng(0)

    def images(count, size, share):
        features, groups = patients(rng, count, size, 0.6, (40,))
        has = (rng.random(count) < share)[groups]
        features[:, 0] += 3 * has
        return features, np.column_stack([has, ~has]), groups

    for _ in range(repeats):
        known, (features, indicators, groups) = images(*training, 0.3), images(*new, mix)
        groups = groups if grouped else np.arange(len(groups))
        yield Reference.fit(*known).compare(features + shift, indicators, groups, whitening_of(known[0]))


def test_new_patients_and_another_mix_of_classes_are_no_shift():
    results = list(shift_tests(150, mix=0.9))
    assert np.mean([result["p_value"] < 0.05 for result in results]) < 0.08
    assert np.mean([result["differs"] for result in results]) < 0.02
    assert np.mean([result["p_value"] < 0.05 for result in shift_tests(20, grouped=False)]) > 0.8


def test_a_shift_that_no_single_image_shows_is_found():
    """Each image's distance from the mean grows from 6.3 to 6.6, where the limit for unfamiliar images is 8."""
    results = list(shift_tests(20, shift=0.3))
    assert all(result["differs"] for result in results)
    assert np.mean([result["distance"] for result in results]) == pytest.approx(0.3 * np.sqrt(40), rel=0.15)


def test_with_one_feature_the_shift_test_is_students():
    values, none = np.random.default_rng(0).normal(0.4, size=(30, 1)), np.empty((30, 0))
    exact = Reference(np.zeros((1, 1)), np.zeros((1, 1)), np.zeros((1, 1)))
    result = exact.compare(values, none, np.arange(30), np.eye(1))
    assert result["p_value"] == pytest.approx(stats.ttest_1samp(values[:, 0], 0).pvalue)
    assert exact.compare(values, none, np.arange(30) % 4, np.eye(1)) == {"images": 30, "groups": 4}
