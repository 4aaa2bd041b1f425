"""How well an embedding tells something else about images of one class, such as their hospital."""

import numpy as np
from scipy.special import log_softmax

from lookalike.data.dataset import rows_by
from lookalike.data.folds import deal_folds
from lookalike.metrics.intervals import Estimate, effective_groups, from_influence
from lookalike.metrics.probes import fit_probe, logits_of
from lookalike.metrics.retrieval import Embedded
from lookalike.metrics.roc import Ranking

_FOLDS, _FEWEST_GROUPS = 5, 10


def predictability(embedded: Embedded, values: np.ndarray) -> Estimate | None:
    """The AUROC of a held-out linear probe for `values` (N,), on pairs of images of the same class.

    0.5 means that the embedding knows no more of them than the class tells. None if there are too few such pairs.
    """
    common = [value for value, rows in rows_by(values) if len(np.unique(embedded.groups[rows])) >= _FEWEST_GROUPS]
    if len(common) < 2:
        return None
    embedded, values = embedded[kept := np.isin(values, common)], np.searchsorted(common, values[kept])
    vectors, folds = embedded.vectors.copy(), deal_folds(values, embedded.groups, _FOLDS, 0)
    for _, rows in rows_by(embedded.labels):
        vectors[rows] -= vectors[rows].mean(axis=0)

    area, total, influence, is_paired = 0.0, 0.0, np.zeros(len(values)), np.zeros(len(values), bool)
    for fold in range(folds.max() + 1):
        held_out, rest = np.flatnonzero(folds == fold), folds != fold
        probe = fit_probe(vectors[rest], values[rest], vectors[:0], values[:0])
        # Only within a fold, since the probes of two folds have other offsets.
        for rows in (held_out[own] for _, own in rows_by(embedded.labels[held_out])):
            scores, present = log_softmax(logits_of(probe, vectors[rows]), axis=1), np.unique(values[rows])
            for value in present if len(present) > 1 else ():
                ranking = Ranking(scores[:, value], is_positive := values[rows] == value)
                weight = is_positive.sum() * (1 - is_positive.mean())  # Van Elteren's, for strata.
                area, total, is_paired[rows] = area + weight * ranking.area(), total + weight, True
                influence[rows] += weight * ranking.influence
    if len(np.unique(embedded.groups[is_paired])) < 2 * _FEWEST_GROUPS:
        return None
    # Each of two images also helps to score the other, which doubles the variance where nothing is to be learned.
    units = effective_groups(embedded.groups[is_paired])
    return from_influence(float(area / total), np.sqrt(2) * influence / total, embedded.groups, units)
