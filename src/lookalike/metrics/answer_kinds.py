"""What differs in the metrics of answers when they are of several findings, or of grades."""

from dataclasses import dataclass
from functools import cached_property, singledispatch
from typing import Any

import numpy as np

from lookalike.data.labels import UNKNOWN, Findings, Grades, LabelKind, Labels
from lookalike.metrics.answers import NO_ANSWER, Answers, calibration_error, joined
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
