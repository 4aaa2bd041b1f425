"""k-means, and how well its clusters agree with the classes."""

import warnings

import numpy as np
from scipy.special import entr

# Restarts steady the result, but cost too much once there are thousands of clusters.
_WORK_FOR_RESTARTS = 2_000_000
# k-means++ passes over all vectors once for each cluster, which takes far longer than the clustering beyond this.
_WORK_FOR_SEEDS_ONE_BY_ONE = 50_000_000
_SEEDING_ROUNDS, _MOST_ITERATIONS_WHEN_LARGE = 64, 25


def kmeans(vectors: np.ndarray, clusters: int, seed: int = 0, most_restarts: int = 10) -> np.ndarray:
    """The cluster of each vector."""
    # scikit-learn takes a second or two to import, and a search needs none of it.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    restarts = int(np.clip(_WORK_FOR_RESTARTS // (len(vectors) * clusters), 1, most_restarts))
    clusters = min(clusters, len(vectors))
    model = KMeans(clusters, n_init=restarts, random_state=seed)
    if len(vectors) * clusters > _WORK_FOR_SEEDS_ONE_BY_ONE:
        model.set_params(init=_seeds_in_rounds(vectors, clusters, seed), max_iter=_MOST_ITERATIONS_WHEN_LARGE)
    with warnings.catch_warnings():
        # Identical vectors give fewer clusters than asked for, which the metrics then show.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit_predict(vectors)


def _seeds_in_rounds(vectors: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """As k-means++, by the squared distance to the nearest seed, but many at a time."""
    from sklearn.metrics import pairwise_distances_argmin_min

    rng, squares, seeds = np.random.default_rng(seed), np.full(len(vectors), 1e6), []
    for places in np.array_split(np.arange(clusters), min(clusters, _SEEDING_ROUNDS)):
        seeds.append(vectors[rng.choice(len(vectors), len(places), replace=False, p=squares / squares.sum())])
        squares = np.minimum(squares, pairwise_distances_argmin_min(vectors, seeds[-1])[1] ** 2 + 1e-12)
    return np.concatenate(seeds)


class Agreement:
    """NMI and pair-counting F1 of a clustering. Images carry weights, so that a bootstrap can repeat them."""

    def __init__(self, labels: np.ndarray, clusters: np.ndarray) -> None:
        cells = np.unique(labels.astype(np.int64) * (clusters.max() + 1) + clusters, return_inverse=True)[1]
        self._partitions = labels, clusters, cells

    def __call__(self, weights: np.ndarray) -> dict[str, float]:
        counts = [np.bincount(partition, weights) for partition in self._partitions]
        of_classes, of_clusters, joint = (float(entr(count / count.sum()).sum()) for count in counts)
        same_class, same_cluster, both = (float(count @ (count - 1)) for count in counts)
        mean_entropy = (of_classes + of_clusters) / 2
        return {
            "nmi": float(np.clip(2 - joint / mean_entropy, 0, 1)) if mean_entropy else 1.0,
            "f1": 2 * both / (same_class + same_cluster) if both else 0.0,
        }
