"""k-means, and how well its clusters agree with the classes."""

import math
import warnings

import numpy as np
from scipy.special import entr

# Restarts steady the result, but cost too much once there are thousands of clusters.
_WORK_FOR_RESTARTS = 2_000_000
# scikit-learn's k-means++ passes over all vectors once for each cluster. Beyond either of these limits, on the clusters
# and on their product with the vectors, that takes far longer than the clustering itself.
_MOST_CLUSTERS_SEEDED_ONE_BY_ONE, _WORK_FOR_SEEDS_ONE_BY_ONE = 300, 50_000_000
_SEEDING_ROUNDS, _MOST_ITERATIONS_WHEN_LARGE = 64, 25


def kmeans(vectors: np.ndarray, clusters: int, seed: int = 0, most_restarts: int = 10) -> np.ndarray:
    """The cluster of each vector."""
    # scikit-learn takes a second or two to import, and a search needs none of it.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    restarts = int(np.clip(_WORK_FOR_RESTARTS // (len(vectors) * clusters), 1, most_restarts))
    clusters = min(clusters, len(vectors))
    model = KMeans(clusters, n_init=restarts, random_state=seed)
    if clusters > _MOST_CLUSTERS_SEEDED_ONE_BY_ONE or len(vectors) * clusters > _WORK_FOR_SEEDS_ONE_BY_ONE:
        model.set_params(init=_seeds_in_rounds(vectors, clusters, seed), n_init=1, max_iter=_MOST_ITERATIONS_WHEN_LARGE)
    with warnings.catch_warnings():
        # Identical vectors give fewer clusters than asked for, which the metrics then show.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return model.fit_predict(vectors)


def _seeds_in_rounds(vectors: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """Greedy k-means++, in which the candidates for many seeds are drawn at once and share one matrix product.

    Candidates are drawn by their squared distance to the nearest seed. Each seed is the candidate of its own few that
    lowers the sum of those distances most.
    """
    rng, lengths = np.random.default_rng(seed), np.square(vectors).sum(axis=1)

    def squared_distances(rows: np.ndarray) -> np.ndarray:
        distances = -2 * vectors[rows] @ vectors.T
        distances += lengths
        distances += lengths[rows, None]
        return np.maximum(distances, 1e-12, out=distances)

    seeds = [rng.integers(len(vectors))]
    (nearest,) = squared_distances(np.array(seeds))
    # As many candidates for each seed as scikit-learn tries, so that NMI is comparable.
    per_round, per_seed = math.ceil(clusters / _SEEDING_ROUNDS), 2 + int(math.log(clusters))
    while count := min(per_round, clusters - len(seeds)):
        chances = nearest.astype(np.float64)
        drawn = rng.choice(len(vectors), (count, per_seed), p=chances / chances.sum())
        for candidates, distances in zip(drawn, np.split(squared_distances(drawn.ravel()), count), strict=True):
            best = np.minimum(distances, nearest, out=distances).sum(axis=1).argmin()
            seeds.append(candidates[best])
            nearest = distances[best].copy()
    return vectors[seeds]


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
