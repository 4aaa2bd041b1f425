"""Operating points: which classes count as positive, the threshold on their probability, and the metrics at it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lookalike.data.labels import LabelKind
from lookalike.errors import LookalikeError, Message, counted, some_of
from lookalike.metrics.intervals import Metrics, as_metrics, share
from lookalike.metrics.thresholds import (
    FEWEST_GROUPS_FOR_A_THRESHOLD,
    rates,
    threshold_for_sensitivity,
    threshold_for_specificity,
)

Rate = Literal["sensitivity", "specificity"]
DECIDING_SIDE = {"sensitivity": "positive", "specificity": "negative"}
"""The side on which each rate is measured, which is also the side on which an unfamiliar image falls."""
_FOLDS = 10


@dataclass(frozen=True)
class Goal:
    """What a user asks of an operating point."""

    positive: tuple[str, ...]
    """The positive classes as the user wrote them, which `LabelKind.positive_classes` interprets."""
    rate: Rate
    level: float

    @classmethod
    def given(
        cls, positive: Sequence[str | int] | str | int | None, sensitivity: float | None, specificity: float | None
    ) -> "Goal | None":
        """Check the options --positive, --sensitivity and --specificity. Return None if none of them is given."""
        if sensitivity is not None and specificity is not None:
            raise LookalikeError("A threshold can fix only one rate. Give --sensitivity or --specificity, not both.")
        if (level := specificity if sensitivity is None else sensitivity) is None:
            if positive is None:
                return None
            raise LookalikeError("--positive needs the rate to reach. Add --sensitivity 0.9 or --specificity 0.9.")
        rate: Rate = "specificity" if sensitivity is None else "sensitivity"
        if not 0 < level < 1:
            raise LookalikeError(f"--{rate} must be a fraction above 0 and below 1, such as 0.9, not {level:g}.")
        texts = [] if positive is None else [positive] if isinstance(positive, str | int) else positive
        return cls(tuple(str(text).strip() for text in texts if str(text).strip()), rate, float(level))


@dataclass(frozen=True)
class HeldOut:
    """A predictor's results on V labelled images that it was not fitted to, from which thresholds are chosen."""

    probabilities: np.ndarray
    """(V, C): the calibrated probabilities."""
    indicators: np.ndarray
    """(V, C): whether each image has each class, as 1, 0 or `UNKNOWN`."""
    groups: np.ndarray
    unfamiliar: np.ndarray


@dataclass(frozen=True)
class Threshold:
    """The probability from which an image is called positive for any of some classes."""

    classes: tuple[int, ...]
    value: float
    images: int
    """The number of images that it was chosen on: positive ones for a sensitivity, negative ones for a specificity."""
    groups: int
    is_extrapolated: bool


@dataclass(frozen=True)
class OperatingPoint:
    """Thresholds that were chosen so that new patients' images reach a sensitivity or a specificity on average.

    An unfamiliar image falls on the side that keeps the goal. For a sensitivity it is positive, with a score of 1,
    since the model cannot clear it. For a specificity it is negative, with a score of 0.
    """

    rate: Rate
    level: float
    thresholds: tuple[Threshold, ...]
    """The threshold for any of the positive classes, followed by one for each finding if there are several."""

    @classmethod
    def choose(cls, goal: Goal, held_out: HeldOut, classes: Sequence[str], kind: LabelKind) -> "OperatingPoint":
        """Choose the thresholds on held-out images. A finding with too few of them gets no threshold of its own."""
        positive = tuple(map(classes.index, kind.positive_classes(goal.positive, classes)))
        return cls(goal.rate, goal.level, ()).chosen_on(held_out, positive, classes, kind)

    def chosen_on(
        self, held_out: HeldOut, positive: tuple[int, ...], classes: Sequence[str], kind: LabelKind
    ) -> "OperatingPoint":
        """Return an operating point with the same rate and level, for these `positive` class numbers."""
        thresholds = []
        for numbers in (positive, *kind.separate_decisions(positive)):
            scores, _, groups = self._deciding_cases(held_out, numbers, kind)
            if (count := len(np.unique(groups))) >= FEWEST_GROUPS_FOR_A_THRESHOLD:
                value, is_extrapolated = self._threshold(scores, groups)
                thresholds.append(Threshold(numbers, value, len(scores), count, is_extrapolated))
            elif not thresholds:
                side = "with" if self.rate == "sensitivity" else "without"
                raise LookalikeError(
                    Message(
                        f"A threshold for a {self.rate} needs held-out images of {FEWEST_GROUPS_FOR_A_THRESHOLD} "
                        f"patients {side} {some_of(classes[number] for number in positive)}, and there are {count}. "
                        "Label more images, or change --positive. A run that used --refit holds none out."
                    )
                )
        return OperatingPoint(self.rate, self.level, tuple(thresholds))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "OperatingPoint":
        """Rebuild an operating point from its `dataclasses.asdict`, after a round trip through JSON."""
        thresholds = (Threshold(**entry | {"classes": tuple(entry["classes"])}) for entry in stored["thresholds"])
        return cls(stored["rate"], stored["level"], tuple(thresholds))

    @property
    def positive(self) -> tuple[int, ...]:
        return self.thresholds[0].classes

    def scores(self, probabilities: np.ndarray, unfamiliar: np.ndarray, kind: LabelKind) -> np.ndarray:
        """Return the scores (N, T) that are compared with the T thresholds."""
        return np.column_stack([self._scores(probabilities, unfamiliar, of.classes, kind) for of in self.thresholds])

    def _scores(
        self, probabilities: np.ndarray, unfamiliar: np.ndarray, classes: Sequence[int], kind: LabelKind
    ) -> np.ndarray:
        of_any = kind.probability_of_any(probabilities[:, list(classes)].astype(float))
        return np.where(unfamiliar, float(self.rate == "sensitivity"), of_any)

    def called(self, scores: np.ndarray) -> np.ndarray:
        """Return whether each score (N, T) reaches its threshold."""
        return scores >= [threshold.value for threshold in self.thresholds]

    def metrics(self, called: np.ndarray, indicators: np.ndarray, groups: np.ndarray, names: Sequence[str]) -> Metrics:
        """Return the thresholds with the metrics of the decisions `called` (N, T), given the true `indicators`."""
        overall, *of_findings = (
            _metrics_at(threshold, column, indicators, groups)
            for threshold, column in zip(self.thresholds, called.T, strict=True)
        )
        metrics = {"positive": [names[number] for number in self.positive], "chosen_for": {self.rate: self.level}}
        findings = [names[threshold.classes[0]] for threshold in self.thresholds[1:]]
        return metrics | overall | ({"per_finding": dict(zip(findings, of_findings, strict=True))} if findings else {})

    def cross_validated(self, held_out: HeldOut, names: Sequence[str], kind: LabelKind) -> Metrics:
        """Return the metrics on the images that chose the thresholds.

        Each image is decided by a threshold that was chosen without its group, or the goal would be met by design.
        """
        scores = self.scores(held_out.probabilities, held_out.unfamiliar, kind)
        called = self.called(scores)
        for place, threshold in enumerate(self.thresholds):
            deciding_scores, rows, groups = self._deciding_cases(held_out, threshold.classes, kind)
            # The deciding groups are dealt first, so that no fold holds them all.
            order = np.r_[np.unique(groups), np.setdiff1d(held_out.groups, groups)]
            folds = np.argsort(order)[np.unique(held_out.groups, return_inverse=True)[1]] % _FOLDS
            for fold in np.unique(folds):
                value, _ = self._threshold(deciding_scores[folds[rows] != fold], groups[folds[rows] != fold])
                called[folds == fold, place] = scores[folds == fold, place] >= value
        return self.metrics(called, held_out.indicators, held_out.groups, names)

    def notes(self, classes: Sequence[str], kind: LabelKind) -> list[str]:
        """Return the sentences that tell a user of the predictions what `positive` means."""
        first, goal = self.thresholds[0], f"a {self.rate} of {100 * self.level:g}%"
        names = [classes[number] for number in self.positive]
        notes = [
            f"A case is positive if the probability of {names[0] if len(names) == 1 else f'any of {some_of(names)}'} "
            f"is at least {100 * first.value:.3g}%. This threshold was chosen for {goal}, on "
            f"{counted(first.images, 'held-out image')}. An image that is unlike the training images counts as "
            f"{DECIDING_SIDE[self.rate]}."
        ]
        if self.thresholds[1:]:
            notes.append(f"Each finding also has a separate threshold for {goal}.")
        chosen = [threshold.classes for threshold in self.thresholds]
        if rare := [classes[entry[0]] for entry in kind.separate_decisions(self.positive) if entry not in chosen]:
            notes.append(f"These findings have too few held-out images for a separate threshold: {some_of(rare)}.")
        if extrapolated := [entry for entry in self.thresholds if entry.is_extrapolated]:
            which = (
                "The threshold"
                if first.is_extrapolated
                else "The threshold for " + some_of(classes[entry.classes[0]] for entry in extrapolated)
            )
            notes.append(f"{which} is extrapolated from too few patients, and may not reach {goal}.")
        return notes

    def _deciding_cases(
        self, held_out: HeldOut, classes: tuple[int, ...], kind: LabelKind
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the scores, rows and groups of the held-out images on which this point's rate is measured."""
        rows = np.flatnonzero(sides_of(held_out.indicators, classes)[self.rate == "specificity"])
        scores = self._scores(held_out.probabilities, held_out.unfamiliar, classes, kind)
        return scores[rows], rows, held_out.groups[rows]

    def _threshold(self, scores: np.ndarray, groups: np.ndarray) -> tuple[float, bool]:
        choose = threshold_for_sensitivity if self.rate == "sensitivity" else threshold_for_specificity
        return choose(scores, groups, self.level)


@dataclass(frozen=True)
class Decisions:
    """An operating point applied to N cases."""

    point: OperatingPoint
    scores: np.ndarray
    """(N, T): the score that each case has for each of the point's thresholds."""

    @property
    def called(self) -> np.ndarray:
        return self.point.called(self.scores)

    def __getitem__(self, rows: np.ndarray) -> "Decisions":
        return Decisions(self.point, self.scores[rows])


def sides_of(indicators: np.ndarray, classes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return two boolean arrays (N,): the images that have any of these classes, and those known to have none."""
    chosen = indicators[:, list(classes)]
    return (chosen == 1).any(axis=1), (chosen == 0).all(axis=1)


def _metrics_at(threshold: Threshold, called: np.ndarray, indicators: np.ndarray, groups: np.ndarray) -> Metrics:
    has, lacks = sides_of(indicators, threshold.classes)
    estimates = rates(called, has, lacks, groups)
    if (known := has | lacks).any():
        estimates["prevalence"] = share(has[known], groups[known])
    counts = {
        "true_positives": called & has,
        "false_negatives": ~called & has,
        "false_positives": called & lacks,
        "true_negatives": ~called & lacks,
    }
    return (
        {"threshold": threshold.value}
        | dict.fromkeys(("sensitivity", "specificity", "ppv", "npv"))
        | as_metrics(estimates)
        | {name: int(cases.sum()) for name, cases in counts.items()}
        | {"chosen_on": {"images": threshold.images, "groups": threshold.groups}}
        | {"is_extrapolated": threshold.is_extrapolated}
    )
