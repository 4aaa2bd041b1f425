"""Finding doubtful labels and outliers among a gallery's cases, with features that were not trained on those labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from lookalike.cache.images import ImageCache, decode_dataset
from lookalike.checks.inspection import inspect_dataset
from lookalike.console import muted, progress_bar, warn
from lookalike.data.dataset import Case, Dataset, rows_by
from lookalike.data.labels import UNKNOWN, LabelKind
from lookalike.data.sampling import at_most
from lookalike.data.splits import deal_folds
from lookalike.errors import LookalikeError
from lookalike.inference.description import MOST_CLASSES_TO_PREDICT, MOST_IMAGES_FOR_A_PREDICTOR
from lookalike.inference.encoder import Encoder
from lookalike.metrics.probes import fit_scales, kernel_features, logits_of, probe_with, standardisation
from lookalike.metrics.retrieval import Embedded, can_search_each_other, nearest
from lookalike.storage.cache import Cache

STRONG_DOUBT = 0.9
"""Summaries count the cases whose score lies above this."""
_NEIGHBOURS, _FOLDS = 5, 5
# Inverse L2 penalties (scikit-learn's C) of the probes. A stiff probe cannot fit single wrong labels.
_LOOSE, _STIFF = 0.01, 0.001
_LEAST_ODDS_TO_LEARN_FROM = 0.04
"""A label is not trained on if its probability is below this fraction of that of the likeliest class."""
# An outlier lies this many interquartile ranges above the upper quartile (Tukey's fence).
_FENCE = 1.5


@dataclass(frozen=True)
class Audit:
    """The result of an audit: how doubtful each label is, which cases are outliers, and each case's neighbours."""

    cases: list[Case]
    images: ImageCache
    doubts: list["Doubt"]
    """A verdict on the label of each labelled case, sorted with the most doubtful label first."""
    neighbours: list[list[tuple[int, float]]]
    """For each case, the row and the similarity of each of its nearest cases in other groups."""
    outliers: list[tuple[int, float]]
    """The row of each outlier with its distance to its nearest neighbours, sorted with the farthest first."""
    has_groups: bool
    warnings: Sequence[str]
    kind: LabelKind


@dataclass(frozen=True)
class Doubt:
    """The audit's verdict on the label of the case in `row`, with the label that the audit suggests."""

    row: int
    suggested: str
    probability: float
    """The probability of the suggested label, if the given label were as common as all others together."""
    score: float
    """How doubtful the given label is: the total probability of all other classes, under that same assumption.

    A grade is weighted by its distance from the given grade. With findings, the other classes are the labels that have
    one finding more or one fewer.
    """


def audit_cases(dataset: Dataset, encoder: Encoder, cache: Cache) -> Audit:
    """Judge every label of the data set against the encoder's features, and find the outliers."""
    with muted():
        inspect_dataset(dataset, encoder.views.settings.window, cache, encoder.views)
    # Drop the warnings of the inspection, which are not about the audit.
    dataset.warnings = []
    images = decode_dataset(dataset, encoder.views, cache)
    encoded, groups = encoder.encode_rows(images, np.arange(len(dataset)), cache), dataset.groups()
    features, labels = _standardised(np.hstack([encoded.vectors, encoded.appearances])), dataset.numbered().numbers
    if not (doubts := _doubts(dataset, features)):
        warn(
            "Only outliers are listed. To judge labels, the audit needs at least two classes, and a class with "
            "images from two groups."
        )

    embedded = Embedded(features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-9), labels, groups)
    searched = at_most(MOST_IMAGES_FOR_A_PREDICTOR, np.arange(len(dataset)), labels)
    nearest_cases = nearest(embedded, embedded[searched], _NEIGHBOURS)
    neighbours = [[(int(searched[place]), similarity) for place, similarity in of_case] for of_case in nearest_cases]
    doubts.sort(key=lambda doubt: -doubt.score)
    return Audit(
        dataset.cases,
        images,
        doubts,
        neighbours,
        _outliers(features, neighbours),
        dataset.has_groups,
        dataset.warnings,
        dataset.kind,
    )


def _doubts(dataset: Dataset, features: np.ndarray) -> list[Doubt]:
    """Return a verdict for each labelled case, or an empty list if there are too few classes or groups to judge."""
    kind = dataset.kind
    rows = np.flatnonzero([kind.can_score(case.label) for case in dataset.cases])
    texts, groups = dataset.labels()[rows].tolist(), dataset.groups()[rows]
    if len(classes := kind.classes(texts)) > MOST_CLASSES_TO_PREDICT:
        raise LookalikeError(
            f"An audit takes up to {MOST_CLASSES_TO_PREDICT} classes, and these data have {len(classes):,}."
        )
    labels = kind.numbered(texts, classes)
    features = features[rows]
    if not can_search_each_other(Embedded(features, labels.numbers, groups)):
        return []
    kernel = kernel_features(features)
    questions = kind.questions(labels.truths(len(classes)))
    held_out = [_held_out_where_known(features, kernel, targets, groups) for targets in questions]
    if not (doubts := kind.doubts(texts, labels, classes, held_out)):
        return []
    return [Doubt(row, *doubt) for row, doubt in zip(rows.tolist(), doubts, strict=True)]


def _held_out_where_known(
    features: np.ndarray, kernel: np.ndarray, targets: np.ndarray, groups: np.ndarray
) -> np.ndarray | None:
    """Return held-out probabilities for the cases whose target is known, at even odds for each case's own target.

    Return None if those cases have fewer than two different targets or fewer than two groups.
    """
    known = targets != UNKNOWN
    if len(np.unique(targets[known])) < 2 or len(np.unique(groups[known])) < 2:
        return None
    rows = slice(None) if known.all() else known  # A slice spares a copy of the features.
    probabilities = held_out_probabilities(features[rows], kernel[rows], targets[rows], groups[rows])
    return at_even_odds(probabilities, targets[rows])


def at_even_odds(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the probabilities (N, C) as they would be if each case's own class were as common as all others together.

    A classifier favours the common classes, so by its plain probabilities most cases of a rare class look mislabelled.
    The odds against a label are now a likelihood ratio, which depends only on how the case looks.
    """
    prevalence, adjusted = np.bincount(labels)[labels] / len(labels), probabilities.astype(float)
    adjusted[np.arange(len(labels)), labels] *= (1 - prevalence) / prevalence
    return adjusted / adjusted.sum(axis=1, keepdims=True)


def held_out_probabilities(
    features: np.ndarray, kernel: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Return each case's class probabilities (N, C), predicted without any label of its group.

    Two cross-validated probes are combined: one on `features`, and one on the `kernel` features made from them.
    """
    # A class with a single group is held out too, because a mistyped label forms such a class.
    folds, feature_sets = deal_folds(labels, groups, _FOLDS, 0).clip(0), (features, kernel)
    logits = np.zeros((len(feature_sets), len(labels), labels.max() + 1), np.float32)
    is_learned = np.zeros(logits.shape[1:], bool)
    with progress_bar("Predicting held-out labels", folds.max() + 1) as advance:
        for fold in range(folds.max() + 1):
            held_out, train = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
            train = at_most(MOST_IMAGES_FOR_A_PREDICTOR, train, labels)
            classes, targets = np.unique(labels[train], return_inverse=True)
            is_learned[np.ix_(held_out, classes if len(classes) > 1 else np.arange(logits.shape[2]))] = True
            if len(classes) > 1:
                trusted = _plausible(features[train], targets)
                for probe_logits, inputs, penalty in zip(logits, feature_sets, (_LOOSE, _STIFF), strict=True):
                    probe = probe_with(penalty, inputs[train[trusted]], targets[trusted])
                    probe_logits[np.ix_(held_out, classes)] = logits_of(probe, inputs[held_out])
            advance(1)
    could_be_right = is_learned[np.arange(len(labels)), labels]
    scales, bias = fit_scales(logits[:, could_be_right], labels[could_be_right])
    return softmax(np.where(is_learned, np.tensordot(scales, logits, 1) + bias, -np.inf), axis=1)


def _plausible(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return whether each label (N,) is plausible enough to train on.

    The more plausible half of every class is always kept, so that a rare class does not vanish.
    """
    logits = logits_of(probe_with(_STIFF, features, labels), features)
    log_odds = logits[np.arange(len(labels)), labels] - logits.max(axis=1)
    medians = np.array([np.median(log_odds[rows]) for _, rows in rows_by(labels)])
    return log_odds >= np.minimum(np.log(_LEAST_ODDS_TO_LEARN_FROM), medians[labels])


def _standardised(features: np.ndarray) -> np.ndarray:
    mean, scale = standardisation(features)
    return ((features - mean) / scale).astype(features.dtype)


def _outliers(features: np.ndarray, neighbours: list[list[tuple[int, float]]]) -> list[tuple[int, float]]:
    """Return the row and distance of each case that is unusually far from its neighbours, the farthest first.

    The distance is the root mean square difference of the standardised features. A cosine distance would miss a case
    that points the same way as its neighbours but is far more extreme.
    """
    distances = {
        row: float(np.sqrt(np.mean(np.square(features[[other for other, _ in of_case]] - features[row]))))
        for row, of_case in enumerate(neighbours)
        if of_case
    }
    low, high = np.percentile(list(distances.values()) or [0], [25, 75])
    beyond = [(row, distance) for row, distance in distances.items() if distance > high + _FENCE * (high - low)]
    return sorted(beyond, key=lambda outlier: -outlier[1])
