"""Doubtful labels and outliers among a gallery's cases, judged by features that never learned those labels."""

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
from lookalike.metrics.probes import fit_scales, kernel_features, logits_of, probe_with
from lookalike.metrics.retrieval import Embedded, can_search_each_other, nearest
from lookalike.storage.cache import Cache

_NEIGHBOURS, _FOLDS = 5, 5
# Inverse penalties of the probes. A stiff one cannot bend to single labels.
_LOOSE, _STIFF = 0.01, 0.001
_LEAST_ODDS_TO_LEARN_FROM = 0.04
# Tukey's fence, in interquartile ranges above the upper quartile.
_FENCE = 1.5


@dataclass(frozen=True)
class Audit:
    cases: list[Case]
    images: ImageCache
    doubts: list["Doubt"]
    """One for each labelled case, the most doubtful first."""
    neighbours: list[list[tuple[int, float]]]
    """For each case, the rows and similarities of the nearest outside its group."""
    outliers: list[tuple[int, float]]
    """Rows, with their mean distance to those neighbours, the farthest first."""
    has_groups: bool
    warnings: Sequence[str]
    kind: LabelKind


@dataclass(frozen=True)
class Doubt:
    row: int
    suggested: str
    probability: float
    """That of the suggested class."""
    score: float
    """That of all other classes, a grade by its distance. With findings, that of the likeliest error in one."""


def audit_cases(dataset: Dataset, encoder: Encoder, cache: Cache) -> Audit:
    with muted():
        inspect_dataset(dataset, encoder.views.settings.window, cache, encoder.views)
    dataset.warnings = []  # They are the inspection's.
    images = decode_dataset(dataset, encoder.views, cache)
    encoded, groups = encoder.encode_rows(images, np.arange(len(dataset)), cache), dataset.groups()
    features, labels = _standardised(np.hstack([encoded.vectors, encoded.appearances])), dataset.numbered().numbers
    if not (doubts := _doubts(dataset, features)):
        warn("Judging labels takes two classes, and a class with two groups. Only outliers are listed.")

    embedded = Embedded(features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-9), labels, groups)
    searched = at_most(MOST_IMAGES_FOR_A_PREDICTOR, np.arange(len(dataset)), labels)
    found = nearest(embedded, embedded[searched], _NEIGHBOURS)
    neighbours = [[(int(searched[place]), similarity) for place, similarity in own] for own in found]
    doubts.sort(key=lambda one: -one.score)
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
    kind = dataset.kind
    rows = np.flatnonzero([kind.can_score(case.label) for case in dataset.cases])
    texts, groups = dataset.labels()[rows].tolist(), dataset.groups()[rows]
    if len(classes := kind.classes(texts)) > MOST_CLASSES_TO_PREDICT:
        raise LookalikeError(f"An audit takes up to {MOST_CLASSES_TO_PREDICT} classes, and there are {len(classes):,}.")
    labels = kind.numbered(texts, classes)
    features = features[rows]
    if not can_search_each_other(Embedded(features, labels.numbers, groups)):
        return []
    kernel = kernel_features(features)
    questions = kind.questions(labels.truths(len(classes)))
    held_out = [_held_out_where_known(features, kernel, answers, groups) for answers in questions]
    if not (doubts := kind.doubts(texts, labels, classes, held_out)):
        return []
    return [Doubt(row, *doubt) for row, doubt in zip(rows.tolist(), doubts, strict=True)]


def _held_out_where_known(
    features: np.ndarray, kernel: np.ndarray, answers: np.ndarray, groups: np.ndarray
) -> np.ndarray | None:
    """The probabilities of the cases whose answer is known. None unless they have two answers and two groups."""
    known = answers != UNKNOWN
    if len(np.unique(answers[known])) < 2 or len(np.unique(groups[known])) < 2:
        return None
    rows = slice(None) if known.all() else known  # A slice spares a copy of the features.
    return held_out_probabilities(features[rows], kernel[rows], answers[rows], groups[rows])


def held_out_probabilities(
    features: np.ndarray, kernel: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """(N, C), each row from two probes that saw no label of its group: on `features`, and on their `kernel` ones."""
    # A class of one group is held out too, since a mistyped label is such a class.
    folds, kinds = deal_folds(labels, groups, _FOLDS, 0).clip(0), (features, kernel)
    logits = np.zeros((len(kinds), len(labels), labels.max() + 1), np.float32)
    is_learned = np.zeros(logits.shape[1:], bool)
    with progress_bar("Predicting held-out labels", folds.max() + 1) as advance:
        for fold in range(folds.max() + 1):
            held_out, rest = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
            rest = at_most(MOST_IMAGES_FOR_A_PREDICTOR, rest, labels)
            classes, own = np.unique(labels[rest], return_inverse=True)
            is_learned[np.ix_(held_out, classes if len(classes) > 1 else np.arange(logits.shape[2]))] = True
            if len(classes) > 1:
                trusted = _plausible(features[rest], own)
                for found, kind, penalty in zip(logits, kinds, (_LOOSE, _STIFF), strict=True):
                    probe = probe_with(penalty, kind[rest[trusted]], own[trusted])
                    found[np.ix_(held_out, classes)] = logits_of(probe, kind[held_out])
            advance(1)
    could_be_right = is_learned[np.arange(len(labels)), labels]
    scales, bias = fit_scales(logits[:, could_be_right], labels[could_be_right])
    return softmax(np.where(is_learned, np.tensordot(scales, logits, 1) + bias, -np.inf), axis=1)


def _plausible(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N,) whether to learn from each label. The better half of a class always stays, however rare it is."""
    logits = logits_of(probe_with(_STIFF, features, labels), features)
    log_odds = logits[np.arange(len(labels)), labels] - logits.max(axis=1)
    medians = np.array([np.median(log_odds[rows]) for _, rows in rows_by(labels)])
    return log_odds >= np.minimum(np.log(_LEAST_ODDS_TO_LEARN_FROM), medians[labels])


def _standardised(features: np.ndarray) -> np.ndarray:
    return (features - features.mean(axis=0)) / np.maximum(features.std(axis=0), 1e-6)


def _outliers(features: np.ndarray, neighbours: list[list[tuple[int, float]]]) -> list[tuple[int, float]]:
    """In standard deviations. An angle would miss the case that is like some others, only far more so."""
    distances = {
        row: float(np.sqrt(np.mean(np.square(features[[other for other, _ in own]] - features[row]))))
        for row, own in enumerate(neighbours)
        if own
    }
    low, high = np.percentile(list(distances.values()) or [0], [25, 75])
    beyond = [(row, distance) for row, distance in distances.items() if distance > high + _FENCE * (high - low)]
    return sorted(beyond, key=lambda one: -one[1])
