"""Retrieval metrics of a cross-validation, in which each fold's model embeds all images in a space of its own."""

from collections.abc import Sequence

import numpy as np

from lookalike.metrics.clustering import kmeans
from lookalike.metrics.retrieval import Embedded, Retrieval, own_group_first, retrieve
from lookalike.metrics.summary import Summary


def summarise_folds(by_fold: Sequence[Embedded], folds: np.ndarray) -> Summary:
    """Each image is searched against all others by the model that held it out. One in no fold is not scored."""
    held_out, labels = np.flatnonzero(folds >= 0), by_fold[0].labels

    def own(values: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(values)[folds[held_out], held_out]

    found = [retrieve(one, one) for one in by_fold]
    values = {name: own([one.values[name] for one in found]) for name in found[0].values}
    retrieval = Retrieval(own([one.scored for one in found]), values, own([one.answers for one in found]))
    clusters = [_named_clusters(one, folds != fold, len(np.unique(labels))) for fold, one in enumerate(by_fold)]
    return Summary(by_fold[0][held_out], retrieval, own(clusters), own(list(map(own_group_first, by_fold))))


def _named_clusters(embedded: Embedded, is_trained: np.ndarray, count: int) -> np.ndarray:
    """Each cluster takes the commonest class of its training images, so that those of different folds compare."""
    clusters, classes = kmeans(embedded.vectors, count), embedded.labels.max() + 1
    votes = np.zeros((count, classes + 1))
    votes[:, -1] = 0.5  # For a cluster with no training image.
    np.add.at(votes, (clusters[is_trained], embedded.labels[is_trained]), 1)
    return votes.argmax(axis=1)[clusters]
