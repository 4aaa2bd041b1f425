"""The metrics of predictions: accuracy, AUROC, calibration and the differential."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property, singledispatch
from typing import Any, Self

import numpy as np

from lookalike.data.dataset import rows_by
from lookalike.data.labels import UNKNOWN, Classes, Findings, Grades, LabelKind, Labels
from lookalike.metrics.intervals import (
    Estimate,
    Metrics,
    Z,
    as_metrics,
    effective_groups,
    from_influence,
    mean_of,
    share,
)

# --- The area under a ROC curve: how often a positive case scores above a negative one. A tie counts half.


class Ranking:
    def __init__(self, scores: np.ndarray, is_positive: np.ndarray, is_negative: np.ndarray | None = None) -> None:
        """It needs cases of both kinds. By default all others are negative; a case that is neither does not count."""
        self._ranks, self._is_positive = np.unique(scores, return_inverse=True)[1], is_positive
        self._is_negative = ~is_positive if is_negative is None else is_negative

    def area(self, weights: np.ndarray | None = None) -> float:
        """NaN if the weights leave only one kind."""
        weights = np.ones(len(self._ranks)) if weights is None else weights
        positives, negatives = weights * self._is_positive, weights * self._is_negative
        with np.errstate(invalid="ignore"):
            return float(positives @ self._below(negatives) / (positives.sum() * negatives.sum()))

    @cached_property
    def influence(self) -> np.ndarray:
        """(N,) each case's part of the area's error, from DeLong's placements."""
        positive, negative, area = self._is_positive, self._is_negative, self.area()
        positives, negatives = positive.sum(), negative.sum()
        of_positives = (self._below(negative) / negatives - area) / positives
        of_negatives = (1 - self._below(positive) / positives - area) / negatives
        return np.where(positive, of_positives, of_negatives * negative)

    def estimate(self, groups: np.ndarray, z: float = Z) -> Estimate:
        # Near 1, an area varies as a share of twice as many cases as the rarer kind has (Hanley and McNeil).
        units = 2 * min(effective_groups(groups[side]) for side in (self._is_positive, self._is_negative))
        return from_influence(self.area(), self.influence, groups, units, z)

    def _below(self, weights: np.ndarray) -> np.ndarray:
        at = np.bincount(self._ranks, weights)
        return (at.cumsum() - at / 2)[self._ranks]


# --- How good predictions are: their accuracy, their ranking of cases, their calibration, and their differentials.

NO_ANSWER = -1
_BINS = 10


@dataclass(frozen=True)
class Answers:
    """What a model said of N images, and the truth. An image with no answer is wrong, and negative for every class."""

    probabilities: np.ndarray
    """(N, C), for the model's classes."""
    predicted: np.ndarray
    """(N,) the likeliest class's number, or `NO_ANSWER`."""
    differential: np.ndarray | None
    """(N, C) whether each class is in it."""
    labels: np.ndarray
    groups: np.ndarray
    names: list[str]
    """The model's C classes, and then those of the images that it does not know."""
    tells_unfamiliar: bool = True
    """If not, every image got an answer, however odd."""
    kind: LabelKind = field(default_factory=Classes)

    def __getitem__(self, rows: np.ndarray) -> Self:
        given = {one.name: getattr(self, one.name) for one in fields(self)}
        return replace(self, **{name: own[rows] for name, own in given.items() if isinstance(own, np.ndarray)})

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def is_known(self) -> np.ndarray:
        return self.labels < self.probabilities.shape[1]

    @cached_property
    def right(self) -> np.ndarray:
        return self.predicted == self.labels

    @property
    def confidence(self) -> np.ndarray:
        return self.probabilities.max(axis=1)

    def sides(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        """(N,) each: whether an image is known to have the class, and whether it is known to lack it."""
        return self.labels == label, self.labels != label

    def said(self, label: int) -> np.ndarray:
        return self.predicted == label

    @cached_property
    def rankings(self) -> dict[int, Ranking]:
        """Each class that occurs, against the rest."""
        sides = {label: self.sides(label) for label in range(self.probabilities.shape[1])}
        return {
            label: Ranking(self.probabilities[:, label], has, lacks)
            for label, (has, lacks) in sides.items()
            if has.any() and (lacks & self.is_known).any()
        }

    def headlines(self, z: float = Z) -> dict[str, Estimate]:
        """The metrics by which two sets of images are compared."""
        each = self.sensitivities(z)
        overall = {"accuracy": share(self.right, self.groups, z), "balanced_accuracy": mean_of(list(each.values()))}
        return overall | self._of_the_kind(z)

    def sensitivities(self, z: float = Z) -> dict[int, Estimate]:
        cases = {label: self.sides(label)[0] for label in range(self.probabilities.shape[1])}
        return {label: share(self.said(label)[has], self.groups[has], z) for label, has in cases.items() if has.any()}

    def means(self, weights: np.ndarray) -> dict[str, float]:
        """Those by which systems are compared, under any weighting of the images."""
        areas = [area for one in self.rankings.values() if not np.isnan(area := one.area(weights))]
        return {
            "accuracy": float(weights @ self.right / weights.sum()),
            "balanced_accuracy": self._balanced_accuracy(weights),
            "auroc": float(np.mean(areas)) if areas else 0.5,
        }

    def metrics(self) -> Metrics:
        """Ready for JSON. No answer can be right for a class that the model does not know, so those stand apart."""
        strangers = self._of_unknown_classes()
        metrics = self[self.is_known]._of_known_classes() if self.is_known.any() else {"intervals": {}}
        unfamiliar = as_metrics({"unfamiliar_share": share(self.predicted == NO_ANSWER, self.groups)})
        return (joined(metrics, unfamiliar) if self.tells_unfamiliar else metrics) | {"unknown_classes": strangers}

    def reliability(self) -> list[tuple[float, Estimate]]:
        """The mean confidence and the accuracy, in each of ten equal bins of the confidence that holds an image."""
        confidence, came_true, groups = self._claims()
        return [
            (float(confidence[rows].mean()), share(came_true[rows], groups[rows]))
            for _, rows in rows_by(_bins_of(confidence))
        ]

    def accuracy_by_share_answered(self) -> tuple[np.ndarray, np.ndarray]:
        """The share of the images at or above each confidence, from the highest, and their accuracy."""
        levels = np.unique(-self.confidence, return_inverse=True)[1]
        counts = np.bincount(levels).cumsum()
        return counts / len(self), np.bincount(levels, self.right).cumsum() / counts

    def _claims(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The probabilities whose calibration is judged, whether each came true, and its group."""
        return self.confidence, self.right, self.groups

    def _calibration_error(self) -> float:
        return calibration_error(self.confidence, self.right)

    def _balanced_accuracy(self, weights: np.ndarray) -> float:
        right, counts = np.bincount(self.labels, weights * self.right), np.bincount(self.labels, weights)
        return float(np.mean(right[counts > 0] / counts[counts > 0]))

    def _of_the_kind(self, z: float) -> dict[str, Estimate]:
        return {}

    def _of_unknown_classes(self) -> Metrics:
        return {
            self.names[label]: {"images": len(rows)} | self[rows]._taken_for()
            for label, rows in rows_by(self.labels)
            if label >= self.probabilities.shape[1]
        }

    def _of_known_classes(self) -> Metrics:
        each = [self._of_class(label) for label in range(self.probabilities.shape[1])]
        estimates = self.headlines()
        if self.rankings and "auroc" not in estimates:
            estimates["auroc"] = self._macro_area()
        plain: Metrics = {"calibration_error": self._calibration_error()}
        if self.differential is not None:
            rows, labels = np.nonzero(np.column_stack([self.sides(label)[0] for label in range(len(each))]))
            if len(rows):
                estimates["differential_coverage"] = share(self.differential[rows, labels], self.groups[rows])
            plain["differential_size"] = float(self.differential.sum(axis=1).mean())
        plain["answers_per_class"] = {
            name: {"images": int(self.sides(label)[0].sum())} | as_metrics(own) | self._taken_for(label)
            for label, (name, own) in enumerate(zip(self.names, each, strict=False))
        }
        return as_metrics(estimates) | plain

    def _of_class(self, label: int) -> dict[str, Estimate]:
        (has, lacks), said = self.sides(label), self.said(label)
        # Name → what counts as a hit, and among which images.
        shares = {
            "sensitivity": (said, has),
            "specificity": (~said, lacks),
            "positive_predictive_value": (has, said & (has | lacks)),
            "negative_predictive_value": (lacks, ~said & (has | lacks)),
        }
        if self.differential is not None:
            shares["coverage"] = self.differential[:, label], has
        found = {name: share(hits[among], self.groups[among]) for name, (hits, among) in shares.items() if among.any()}
        return found | ({"auroc": self.rankings[label].estimate(self.groups)} if label in self.rankings else {})

    def _macro_area(self, z: float = Z) -> Estimate:
        """With two classes, each has the same area."""
        if self.probabilities.shape[1] == 2:
            return next(iter(self.rankings.values())).estimate(self.groups, z)
        return self._mean_area(z)

    def _mean_area(self, z: float) -> Estimate:
        """The classes' areas are of the same images, so their errors are added image by image."""
        each = [one.estimate(self.groups, z) for one in self.rankings.values()]
        mean, influence = mean_of(each), sum(one.influence for one in self.rankings.values()) / np.float64(len(each))
        return mean.widened_to(from_influence(mean.value, np.asarray(influence), self.groups, np.inf, z))

    def _taken_for(self, label: int | None = None) -> Metrics:
        """Of one class's images or of all: the share with each wrong answer, the commonest first, and with none."""
        said = self.predicted if label is None else self.predicted[self.labels == label]
        wrong, counts = np.unique(said[(said != label) & (said != NO_ANSWER)], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        return {
            "taken_for": {self.names[wrong[place]]: float(counts[place] / len(said)) for place in order},
            **({"unfamiliar_share": float((said == NO_ANSWER).mean())} if len(said) and self.tells_unfamiliar else {}),
        }


def _bins_of(probabilities: np.ndarray) -> np.ndarray:
    return np.minimum((probabilities * _BINS).astype(int), _BINS - 1)


def calibration_error(probabilities: np.ndarray, came_true: np.ndarray) -> float:
    return float(np.abs(np.bincount(_bins_of(probabilities), probabilities - came_true)).sum() / len(probabilities))


def joined(first: Metrics, second: Metrics) -> Metrics:
    """With the intervals of both."""
    return first | second | {"intervals": first["intervals"] | second["intervals"]}


# --- What differs in the metrics of answers when they are of several findings, or of grades.


def answers_of(
    kind: LabelKind,
    probabilities: np.ndarray,
    unfamiliar: np.ndarray | None,
    differential: np.ndarray | None,
    truth: Labels,
    groups: np.ndarray,
) -> Answers:
    """`truth` is numbered from the model's classes. Without `unfamiliar`, the model cannot tell which images are."""
    predicted = np.where(False if unfamiliar is None else unfamiliar, NO_ANSWER, probabilities.argmax(axis=1))
    shared = probabilities, predicted, differential, truth.numbers, groups, truth.names, unfamiliar is not None
    return _answers(kind, truth, *shared, kind)


@singledispatch
def _answers(kind: LabelKind, truth: Labels, *shared: Any) -> Answers:
    """Any kind gets the metrics of classes, unless it registers a subclass of `Answers` with metrics of its own."""
    return Answers(*shared)


@_answers.register
def _of_findings(kind: Findings, truth: Labels, *shared: Any) -> Answers:
    return FindingAnswers(*shared, marks=truth.values)


@_answers.register
def _of_grades(kind: Grades, truth: Labels, *shared: Any) -> Answers:
    return GradeAnswers(*shared, places=tuple(kind.values_of(truth.names).tolist()), span=kind.span)


@dataclass(frozen=True, kw_only=True)
class FindingAnswers(Answers):
    """Each finding is a question of its own, answered with yes above 50%. An unknown one counts nowhere."""

    marks: np.ndarray
    """(N, names)."""

    @cached_property
    def is_known(self) -> np.ndarray:
        return (self._own_marks != UNKNOWN).any(axis=1)

    @cached_property
    def right(self) -> np.ndarray:
        """(N,) the share of an image's known findings."""
        said = np.column_stack([self.said(label) for label in range(self.probabilities.shape[1])])
        return (said == self._own_marks).sum(axis=1) / (self._own_marks != UNKNOWN).sum(axis=1).clip(1)

    def sides(self, label: int) -> tuple[np.ndarray, np.ndarray]:
        return self.marks[:, label] == 1, self.marks[:, label] == 0

    def said(self, label: int) -> np.ndarray:
        return (self.probabilities[:, label] > 0.5) & (self.predicted != NO_ANSWER)

    def headlines(self, z: float = Z) -> dict[str, Estimate]:
        found = {"accuracy": share(self.right, self.groups, z)}
        rates = [share(hits[among], self.groups[among], z) for hits, among in self._rates]
        return found | ({"balanced_accuracy": mean_of(rates), "auroc": self._macro_area(z)} if rates else {})

    @property
    def _own_marks(self) -> np.ndarray:
        return self.marks[:, : self.probabilities.shape[1]]

    @cached_property
    def _rates(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """What is a hit and among which images, for each finding's sensitivity and for its specificity."""
        return [
            pair
            for label in self.rankings
            for pair in zip((self.said(label), ~self.said(label)), self.sides(label), strict=True)
        ]

    def _macro_area(self, z: float = Z) -> Estimate:
        return self._mean_area(z)

    def _balanced_accuracy(self, weights: np.ndarray) -> float:
        rates = [weights @ (hits & among) / total for hits, among in self._rates if (total := weights @ among)]
        return float(np.mean(rates)) if rates else 0.5

    def _claims(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, labels = np.nonzero(self._own_marks != UNKNOWN)
        return self.probabilities[rows, labels], self.marks[rows, labels] == 1, self.groups[rows]

    def _calibration_error(self) -> float:
        each = zip(self.probabilities.T, self._own_marks.T, (self._own_marks != UNKNOWN).T, strict=True)
        return float(
            np.mean([calibration_error(own[known], marks[known]) for own, marks, known in each if known.any()])
        )

    def _of_unknown_classes(self) -> Metrics:
        first = self.probabilities.shape[1] + 1  # After the model's findings comes having none.
        counts = (self.marks[:, first:] == 1).sum(axis=0).tolist()
        return {name: {"images": n, "taken_for": {}} for name, n in zip(self.names[first:], counts, strict=True) if n}

    def _taken_for(self, label: int | None = None) -> Metrics:
        return {"taken_for": {}}


@dataclass(frozen=True, kw_only=True)
class GradeAnswers(Answers):
    """Kappa and the mean error are of the rounded expected grade, and count in steps of the order."""

    places: tuple[int, ...]
    """By class number."""
    span: int

    def means(self, weights: np.ndarray) -> dict[str, float]:
        said, true = self._graded
        errors = {"mean_error": float(np.average(np.abs(said - true), weights=weights))}
        return super().means(weights) | {"kappa": _kappa(said, true, weights / weights.sum())[0]} | errors

    def metrics(self) -> Metrics:
        """Even a grade that the model never learned is missed by a known distance."""
        return joined(super().metrics(), as_metrics(self._of_the_kind(Z)))

    @cached_property
    def _graded(self) -> tuple[np.ndarray, np.ndarray]:
        """(N,) each: the place of the rounded expected grade, and that of the true one."""
        places = np.array(self.places)
        return np.round(self.probabilities @ places[: self.probabilities.shape[1]]), places[self.labels]

    def _of_the_kind(self, z: float) -> dict[str, Estimate]:
        said, true = self._graded
        kappa, influence = _kappa(said, true, np.full(len(self), 1 / len(self)))
        # Both intervals are worked out from 0 to 1, and stretched to the metric's own range.
        of_kappa = from_influence((kappa + 1) / 2, influence / 2, self.groups, effective_groups(self.groups), z)
        of_error = share(np.abs(said - true) / self.span, self.groups, z)
        return {
            "kappa": Estimate(kappa, 2 * of_kappa.low - 1, 2 * of_kappa.high - 1),
            "mean_error": Estimate(*(self.span * value for value in vars(of_error).values())),
        }


def _kappa(said: np.ndarray, true: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
    """Cohen's, with quadratic weights; and each image's part of its error. `shares` sum to 1."""
    observed = (said - true) ** 2
    by_chance = said**2 + true**2 - 2 * (said * (shares @ true) + true * (shares @ said))
    expected = shares @ (said**2 + true**2) - 2 * (shares @ said) * (shares @ true)
    if expected < 1e-9:
        return 0.0, np.zeros(len(said))
    ratio = shares @ observed / expected
    influence = ratio * (by_chance - shares @ by_chance) - (observed - shares @ observed)
    return float(1 - ratio), shares * influence / expected
