"""k-means, and how well its clusters agree with the classes."""

import warnings

import numpy as np
from scipy.stats import entropy
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

# Restarts steady the result, but cost too much once there are thousands of clusters.
_WORK_FOR_RESTARTS = 2_000_000


def kmeans(vectors: np.ndarray, clusters: int, seed: int = 0, most_restarts: int = 10) -> np.ndarray:
    """The cluster of each vector."""
    restarts = int(np.clip(_WORK_FOR_RESTARTS // (len(vectors) * clusters), 1, most_restarts))
    with warnings.catch_warnings():
        # Identical vectors give fewer clusters than asked for, which the figures then show.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return KMeans(min(clusters, len(vectors)), n_init=restarts, random_state=seed).fit_predict(vectors)


class Agreement:
    """NMI and pair-counting F1 of a clustering. Images carry weights, so that a bootstrap can repeat them."""

    def __init__(self, labels: np.ndarray, clusters: np.ndarray) -> None:
        cells = np.unique(labels.astype(np.int64) * (clusters.max() + 1) + clusters, return_inverse=True)[1]
        self._partitions = labels, clusters, cells

    def __call__(self, weights: np.ndarray) -> dict[str, float]:
        counts = [np.bincount(partition, weights) for partition in self._partitions]
        of_classes, of_clusters, joint = (float(entropy(count)) for count in counts)
        same_class, same_cluster, both = (float(count @ (count - 1)) for count in counts)
        mean_entropy = (of_classes + of_clusters) / 2
        return {
            "nmi": float(np.clip(2 - joint / mean_entropy, 0, 1)) if mean_entropy else 1.0,
            "f1": 2 * both / (same_class + same_cluster) if both else 0.0,
        }
