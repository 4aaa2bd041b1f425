import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from scipy import stats
from sklearn.metrics import normalized_mutual_info_score

import lookalike
from lookalike.evaluation.protocols import Paired, TrainingGallery, evaluate_protocols, subspace_metrics
from lookalike.inference.description import Subspaces
from lookalike.metrics import embedding
from lookalike.metrics.embedding import Agreement, spectral_decay
from lookalike.metrics.retrieval import Embedded, retrieve
from lookalike.metrics.summary import Repeats, Summary, difference


def blobs(seed, count=90, classes=4, spread=1.0, dim=8):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(count) ** 2 % (2 * classes + 3) % classes)
    vectors = rng.normal(size=(classes, dim))[labels] + spread * rng.normal(size=(count, dim))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return Embedded(vectors.astype(np.float32), labels, rng.integers(count // 2, size=count))


def by_plain_loops(queries, gallery):
    rows = []
    for vector, label, group in zip(queries.vectors, queries.labels, queries.groups, strict=True):
        others = [i for i in range(len(gallery)) if gallery.groups[i] != group]
        hits = [gallery.labels[i] == label for i in sorted(others, key=lambda i: -float(gallery.vectors[i] @ vector))]
        if classmates := sum(hits):
            precisions = [sum(hits[: rank + 1]) / (rank + 1) * hit for rank, hit in enumerate(hits)]
            row = {f"recall_at_{k}": any(hits[:k]) for k in (1, 2, 4, 10)}
            row["map_at_r"] = sum(precisions[:classmates]) / classmates
            row["paper_map"] = sum(precisions[: classmates + 1]) / (classmates + 1)
            discounts = 1 / np.log2(np.arange(10) + 2)
            row["ndcg_at_10"] = sum(discounts[: len(hits)] * hits[:10]) / sum(discounts[:classmates])
            rows.append((label, row))
    means = {name: np.mean([row[name] for _, row in rows]) for name in rows[0][1]}
    by_class = [
        np.mean([row["recall_at_1"] for own, row in rows if own == label]) for label in {own for own, _ in rows}
    ]
    return means | {"balanced_recall_at_1": np.mean(by_class)}


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(20, 70), st.integers(2, 12))
def test_retrieval_agrees_with_plain_loops(seed, count, classes):
    queries, gallery = blobs(seed, count, classes), blobs(seed + 1, count + 9, classes)
    for searched in (queries, gallery):
        found = Summary(queries, retrieve(queries, searched)).means()
        assert found == pytest.approx(by_plain_loops(queries, searched), abs=1e-6)


def test_score_agrees_with_pytorch_metric_learning():
    data = blobs(1, 300, 5)
    names = "precision_at_1", "mean_average_precision_at_r"
    options = {
        "include": names,
        "k": "max_bin_count",
        "knn_func": CustomKNN(CosineSimilarity()),
        "device": torch.device("cpu"),
    }
    plain = AccuracyCalculator(**options).get_accuracy(data.vectors, data.labels)
    balanced = AccuracyCalculator(**options, avg_of_avgs=True).get_accuracy(data.vectors, data.labels)
    ours = lookalike.score(7 * data.vectors, data.labels)
    assert ours["recall_at_1"] == pytest.approx(plain[names[0]])
    assert ours["map_at_r"] == pytest.approx(plain[names[1]], abs=1e-6)
    assert ours["balanced_recall_at_1"] == pytest.approx(balanced[names[0]])


def test_nmi_and_f1_agree_with_their_definitions():
    labels, clusters = np.random.default_rng(0).integers(4, size=(2, 60))
    clusters[:30] = labels[:30]
    pairs = [(labels[i] == labels[j], clusters[i] == clusters[j]) for i, j in itertools.combinations(range(60), 2)]
    f1 = 2 * sum(a and b for a, b in pairs) / sum(int(a) + int(b) for a, b in pairs)
    expected = {"nmi": normalized_mutual_info_score(labels, clusters), "f1": f1}
    assert Agreement(labels, clusters)(np.ones(60)) == pytest.approx(expected)


def test_perfect_retrieval_gives_the_papers_map_its_ceiling():
    labels = np.repeat([0, 1], 5)
    metrics = lookalike.score(np.eye(2)[labels], labels)
    assert (metrics["map_at_r"], metrics["paper_map"], metrics["nmi"]) == pytest.approx((1, 0.8, 1))


def test_identical_vectors_earn_nothing_from_their_order():
    assert lookalike.score(np.ones((20, 3)), np.repeat(["a", "b"], 10))["recall_at_1"] == 0


def test_a_query_with_no_classmate_outside_its_group_is_counted_and_left_out():
    metrics = lookalike.score(np.eye(3)[[0, 0, 1, 1, 2, 2]], list("aabbcc"), ["p", "q", "r", "r", "", None])
    assert (metrics["queries"], metrics["queries_left_out"], metrics["recall_at_1"]) == (4, 2, 1)


def test_intervals_resample_groups_and_not_images():
    data = blobs(2, 400, spread=1.5)
    alone = lookalike.score(data.vectors, data.labels)
    copied = lookalike.score(np.tile(data.vectors, (4, 1)), np.tile(data.labels, 4), np.tile(np.arange(400), 4))
    binomial = 2 * 1.96 * np.sqrt(alone["recall_at_1"] * (1 - alone["recall_at_1"]) / 400)
    for metrics in (alone, copied):
        assert np.ptp(metrics["intervals"]["recall_at_1"]) == pytest.approx(binomial, rel=0.15)


def test_protocols_keep_the_inflated_figure_apart():
    data = blobs(3, 60, spread=3)
    twins = Embedded(np.tile(data.vectors, (2, 1)), np.tile(data.labels, 2), np.tile(np.arange(60), 2))
    gallery = Embedded(data.vectors, data.labels, np.arange(60, 120))
    metrics = evaluate_protocols(
        Paired(twins, twins), TrainingGallery(gallery, gallery, np.ones(60, bool)), list("abcd")
    )
    within = metrics["protocols"]["against_each_other"]
    assert metrics["recall_at_1"] == pytest.approx(by_plain_loops(twins, twins)["recall_at_1"])
    assert metrics["recall_at_1"] < within["own_group_allowed"]["recall_at_1"] == 1
    assert metrics["protocols"]["against_training"]["model"]["recall_at_1"] == 1
    assert within["commonest_class"]["recall_at_1"] == pytest.approx(np.bincount(data.labels).max() / 60)
    assert within["commonest_class"]["balanced_recall_at_1"] == pytest.approx(1 / len(set(data.labels)))


def test_each_subspace_is_scored_alone():
    good, bad = blobs(4, spread=0.1), blobs(5, spread=9)
    joined = Embedded(np.hstack([0.1**0.5 * good.vectors, 0.9**0.5 * bad.vectors]), good.labels, good.groups)
    noise = Embedded(bad.vectors, good.labels, good.groups)
    found = [own["recall_at_1"] for own in subspace_metrics(joined, Subspaces([8, 8], [0.1, 0.9]))]
    assert found == pytest.approx([1, by_plain_loops(noise, noise)["recall_at_1"]])


def test_spectral_decay_is_the_divergence_from_a_flat_spectrum():
    vectors = blobs(6).vectors
    assert spectral_decay(vectors) == pytest.approx(stats.entropy(np.ones(8), np.linalg.svd(vectors)[1]), rel=1e-4)
    assert spectral_decay(np.eye(5)) == pytest.approx(0, abs=1e-9)
    assert np.isfinite(spectral_decay(np.ones((9, 4))))


@pytest.mark.parametrize(
    ("vectors", "labels", "cause"),
    [
        (np.ones((4, 2)), "aab", "do not fit"),
        (np.ones((4, 2)), "aaaa", "two classes"),
        (np.full((4, 2), np.nan), "aabb", "NaN"),
        (np.eye(4), "abcd", "nothing to score"),
    ],
)
def test_score_refuses_bad_input(vectors, labels, cause):
    with pytest.raises(lookalike.LookalikeError, match=cause):
        lookalike.score(vectors, list(labels))


def test_differences_are_paired_and_count_the_spread_over_seeds():
    def repeats(*spreads):
        return Repeats([Summary(data, retrieve(data, data)) for data in (blobs(7, 300, spread=s) for s in spreads)])

    weak = repeats(2.0)
    same = difference(weak, weak)["recall_at_1"]
    assert (same["interval"], same["verdict"]) == ([0, 0], "within noise")
    assert difference(repeats(0.5, 0.51), weak)["recall_at_1"]["verdict"] == "better"
    assert difference(weak, repeats(0.5, 0.51))["recall_at_1"]["verdict"] == "worse"
    erratic = difference(repeats(0.1, 1.9), weak)["recall_at_1"]
    assert erratic["mean"] > 0.15
    assert erratic["verdict"] == "within noise"


def test_seeding_in_rounds_finds_many_separate_clusters(monkeypatch):
    monkeypatch.setattr(embedding, "_WORK_FOR_SEEDS_ONE_BY_ONE", 0)
    monkeypatch.setattr(embedding, "_WORK_FOR_RESTARTS", 0)
    rng, labels = np.random.default_rng(0), np.arange(200).repeat(5)
    vectors = rng.normal(size=(200, 32))[labels] + 0.01 * rng.normal(size=(1000, 32))
    # Random seeds would miss a third of the clusters, for an F1 near 0.7.
    assert lookalike.score(vectors, labels)["f1"] > 0.95


def test_how_often_the_own_group_comes_first():
    rng = np.random.default_rng(0)
    groups = rng.integers(40, size=80)
    vectors = rng.normal(size=(40, 6))[groups] + 0.6 * rng.normal(size=(80, 6))
    unit, firsts = vectors / np.linalg.norm(vectors, axis=1, keepdims=True), []
    for query in range(80):
        others = [row for row in range(80) if row != query]
        if groups[query] in groups[others]:
            firsts.append(groups[max(others, key=lambda row: unit[row] @ unit[query])] == groups[query])
    metrics = lookalike.score(vectors, groups % 3, groups)
    assert 0.2 < metrics["same_group_recall_at_1"] == pytest.approx(np.mean(firsts))
    low, high = metrics["intervals"]["same_group_recall_at_1"]
    assert 0 < low < np.mean(firsts) < high < 1
    assert "same_group_recall_at_1" not in lookalike.score(vectors, groups % 3)
    assert lookalike.score(np.ones((80, 2)), groups % 3, groups)["same_group_recall_at_1"] == 0
