"""The structure of a set of embeddings: k-means clusters, the spectrum of singular values, and a 2D layout."""

import math
import warnings

import numpy as np
from scipy.special import entr

# Restarts make k-means more stable, but are slow. Their number is this budget over the product of vectors and clusters.
_WORK_FOR_RESTARTS = 2_000_000
# scikit-learn's k-means++ seeding passes over all vectors once for each cluster, which can take far longer than the
# clustering. A faster seeding is used above this many clusters, or above this product of vectors and clusters.
_MOST_CLUSTERS_SEEDED_ONE_BY_ONE, _WORK_FOR_SEEDS_ONE_BY_ONE = 300, 50_000_000
_SEEDING_ROUNDS, _MOST_ITERATIONS_WHEN_LARGE = 64, 25

# A singular value below this share of the total is rounding noise. Zero would make the spectral decay infinite.
_SMALLEST_SHARE = 1e-8

MOST_LAYOUT_POINTS = 1500
"""The largest number of embeddings that callers lay out with t-SNE."""
_NEAREST_LANDMARKS, _REACH_IN_THE_LAYOUT, _DISTANCE_EXPONENT, _VECTORS_AT_ONCE = 15, 0.08, 3, 4096


def kmeans(vectors: np.ndarray, clusters: int, seed: int = 0, most_restarts: int = 10) -> np.ndarray:
    """Return the cluster number (N,) of each vector."""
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
    """Return initial centres by greedy k-means++, drawing the candidates for many centres in one matrix product.

    Candidates are drawn in proportion to their squared distance to the nearest centre so far. Each centre has a few
    candidates, and takes the candidate that lowers the sum of those distances most.
    """
    rng, lengths = np.random.default_rng(seed), np.square(vectors).sum(axis=1)

    def squared_distances(rows: np.ndarray) -> np.ndarray:
        distances = -2 * vectors[rows] @ vectors.T
        distances += lengths
        distances += lengths[rows, None]
        return np.maximum(distances, 1e-12, out=distances)

    seeds = [rng.integers(len(vectors))]
    (nearest,) = squared_distances(np.array(seeds))
    # Try as many candidates for each centre as scikit-learn does, so that NMI stays comparable.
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
    """The agreement of clusters with classes, as NMI and pair-counting F1.

    Call it with a weight for each image. A bootstrap uses the weights to say how often each image was drawn.
    """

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


def spectrum(vectors: np.ndarray) -> np.ndarray:
    """Return the singular values of the uncentred (N, D) matrix as shares of their sum, the largest first."""
    wide = vectors.astype(np.float64)
    values = np.sqrt(np.linalg.eigvalsh(wide.T @ wide).clip(0))[::-1][: len(vectors)]
    return np.maximum(values / values.sum(), _SMALLEST_SHARE)


def spectral_decay(vectors: np.ndarray) -> float:
    """Return the KL divergence from the uniform distribution to the spectrum of singular values, in nats.

    It is 0 if the embeddings use every direction equally, and grows as a few directions dominate.
    """
    shares = spectrum(vectors)
    return float(-np.log(len(shares)) - np.log(shares).mean())


def plane_layout(vectors: np.ndarray) -> np.ndarray:
    """Return a 2D position (N, 2) for each vector by t-SNE, with both coordinates scaled to lie between 0 and 1."""
    # scikit-learn takes a second or two to import.
    from sklearn.manifold import TSNE

    if len(vectors) < 3:
        return np.linspace([0.25, 0.5], [0.75, 0.5], len(vectors))
    perplexity = min(30, (len(vectors) - 1) / 3)
    points = TSNE(perplexity=perplexity, init="random", max_iter=500, random_state=0).fit_transform(vectors)
    return (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9)


def placed_among(vectors: np.ndarray, landmarks: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return a 2D position (N, 2) for each vector, as a weighted mean of the `places` of its nearest `landmarks`.

    Vectors and landmarks have unit length. Only landmarks that lie close to the nearest landmark in the layout count,
    because the mean of two distant clusters would fall into the empty space between them.
    """
    count, placed = min(_NEAREST_LANDMARKS, len(landmarks)), np.empty((len(vectors), 2))
    for start in range(0, len(vectors), _VECTORS_AT_ONCE):
        distances = 1 - vectors[start : start + _VECTORS_AT_ONCE] @ landmarks.T
        nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
        nearest = np.take_along_axis(nearest, np.take_along_axis(distances, nearest, 1).argsort(axis=1), 1)
        squares, near = np.maximum(np.take_along_axis(distances, nearest, 1), 1e-6), places[nearest]
        apart = np.linalg.norm(near - near[:, :1], axis=2)
        weights = (squares[:, :1] / squares) ** _DISTANCE_EXPONENT * np.exp(-((apart / _REACH_IN_THE_LAYOUT) ** 2))
        placed[start : start + _VECTORS_AT_ONCE] = (weights[..., None] * near).sum(axis=1) / weights.sum(
            axis=1, keepdims=True
        )
    return placed
