"""k-means with many clusters takes a quicker way to its seeds, and clusters as well as scikit-learn does."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score

from lookalike.metrics.embedding import kmeans


def classes_of_four(count):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(count), 4)
    vectors = (rng.normal(size=(count, 32))[labels] + 0.6 * rng.normal(size=(len(labels), 32))).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), labels


def test_few_clusters_are_those_of_scikit_learn():
    vectors, _ = classes_of_four(100)
    assert kmeans(vectors, 100).tolist() == KMeans(100, n_init=10, random_state=0).fit_predict(vectors).tolist()


def test_many_clusters_are_as_good_without_a_pass_for_each_seed(monkeypatch):
    vectors, labels = classes_of_four(600)
    expected = normalized_mutual_info_score(labels, KMeans(600, n_init=1, random_state=0).fit_predict(vectors))
    monkeypatch.delattr("sklearn.cluster._kmeans._kmeans_plusplus")
    found = kmeans(vectors, 600)
    assert normalized_mutual_info_score(labels, found) == pytest.approx(expected, abs=0.005)
    assert found.tolist() == kmeans(vectors, 600).tolist()


def test_a_collapsed_embedding_is_one_cluster():
    assert len(set(kmeans(np.full((800, 4), 0.5, np.float32), 400))) == 1
