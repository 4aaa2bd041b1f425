"""The kind of label that gives each case a number, such as an age or a size.

Training, splitting and browsing need classes, so the numbers are also sorted into up to ten ranges that hold about
equally many cases. The ranges serve as the model's classes. Relevance, predictions and their errors use the numbers.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from lookalike.data.labels.kind import LabelKind, Labels, TableRules, register_kind
from lookalike.data.labels.reporting import Baseline, Wording
from lookalike.data.labels.text import folded
from lookalike.data.quantities import as_ranges, band_names, is_missing, number_text
from lookalike.errors import LookalikeError, Message, some_of

_MOST_RANGES, _GROUPS_IN_A_RANGE = 10, 30
# With this decay, a value in the middle of its range gives about a fifth of its training target to each neighbour.
_TARGET_DECAY = 1.0
# A number is suspect if it lies this many times the width of the middle 80% of the numbers outside that span.
_FAR_OUT = 3
# An audit doubts a number whose miss is this many times the median miss. That is 3 deviations of a normal distribution.
_DOUBTFUL_MISS = 4.5


@register_kind
@dataclass(frozen=True)
class Numbers(LabelKind):
    """Labels that are numbers. Relevance falls linearly with the distance between two numbers' percentiles.

    `Labels.values` holds each case's number, or NaN if its label is no number. `Labels.numbers` holds its range.
    """

    column: str
    """The title of the column that the numbers came from, which names the quantity in reports."""
    bounds: tuple[float, ...]
    """The bounds of the ranges in rising order. The outer ranges are open, so the outer bounds only set the scale."""

    name = "numbers"
    class_noun = "ranges"
    predicts_classes = False
    comparison_metrics = ("mean_error", "ndcg_at_10")
    subgroup_metrics = ("mean_error", "mean_signed_error", "interval_coverage", "ndcg_at_10")
    mean_sensitivity = None
    opening_templates = ("opening_error.html", "opening_ndcg.html")
    wording = Wording(
        noun="range",
        near_neighbours="come close to the query's value",
        match="a value in the same range",
        relevance="The relevance of two images fell linearly with the distance between the percentiles of their "
        "values. For batches, splits and R@1, the values were sorted into ranges of about equal size.",
        unknown_classes="",
        doubt="For a number, the score is no probability. It rises with the distance from the expected value, and "
        "passes 90% where that distance is several times the usual one.",
        unscored="ranges have fewer than {} in no metric of the search",
        unfamiliar="no prediction of their own, and counted with the median of the training values",
        map_colour=" An image is coloured by the range of its value.",
        terms={
            "mean_error": "Mean error: the mean absolute difference between the predicted and the true value, in the "
            "unit of the column.",
            "recall_at_1": "{usual} Here a class is a range of values.",
            "unfamiliar_share": "Unfamiliar: images unlike the training images. For the errors, such an image counts "
            "as if the model had answered the median of the training values.",
            "ndcg_at_10": "{usual} Relevance falls evenly with the distance between two values' percentiles.",
        },
    )

    @classmethod
    def fitted(cls, column: str, labels: Sequence[str], groups: int) -> Self:
        """Choose ranges with round bounds for these labels, which come from this many independent groups."""
        values = np.array([value for value in map(_value_of, labels) if not math.isnan(value)])
        if len(distinct := np.unique(values)) < 2:
            return cls(column, ())
        count = int(np.clip(groups // _GROUPS_IN_A_RANGE, 2, _MOST_RANGES))
        inner = np.unique(np.quantile(values, np.arange(1, count) / count, method="higher"))
        inner = inner[inner > distinct[0]] if inner[-1] > distinct[0] else distinct[1:2]
        low, high = np.quantile(values[values < inner[0]], 0.1), np.quantile(values[values >= inner[-1]], 0.9)
        exact = np.r_[low, inner, max(high, inner[-1] + (inner[0] - low) / 100)]
        # Each bound is rounded to a power of ten below the distance to its nearest neighbour, which keeps their order.
        gaps = np.diff(exact)
        digits = 1 - np.ceil(np.log10(np.minimum(np.r_[gaps, np.inf], np.r_[np.inf, gaps]) / 2))
        return cls(column, tuple(round(float(bound), int(kept)) for bound, kept in zip(exact, digits, strict=True)))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self | None:
        numbers = stored.get("numbers")
        return cls(numbers["column"], tuple(numbers["bounds"])) if isinstance(numbers, Mapping) else None

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"numbers": {"column": self.column, "bounds": list(self.bounds)}}

    def cell_settings(self) -> dict[str, Any]:
        return {"numbers": True}

    def flags(self) -> dict[str, str]:
        return {"--label": "", "--target": "label"}

    @cached_property
    def ranges(self) -> list[str]:
        """The names of all ranges in rising order, such as "40 to under 50"."""
        return band_names(self.bounds[1:-1])

    def parts(self, label: str) -> list[str]:
        value = _value_of(label)
        return [label if math.isnan(value) else self.ranges[np.searchsorted(self.bounds[1:-1], value, "right")]]

    def shown(self, label: str, name_of: Callable[[str], str] = str) -> str:
        return label

    def caption(self, label: str) -> str | None:
        return f"{_value_of(label):g}" if self.can_score(label) else None

    def named(self, labels: Iterable[str]) -> set[str]:
        return {self.parts(label)[0] for label in set(labels) - {""}}

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (self._centres.get(name, math.inf), name))

    def votes(self, labels: Sequence[str]) -> list[tuple[str, float]]:
        return super().votes([self.parts(label)[0] for label in labels])

    def can_score(self, label: str) -> bool:
        return not math.isnan(_value_of(label))

    def check_for_training(self, labels: Sequence[str], source: str) -> None:
        if not self.bounds:
            raise LookalikeError(f"In {source}, every case has the same {self.column}. Check --target.")

    def check_can_score(self, model_kind: LabelKind) -> None:
        if model_kind.name != self.name:
            raise LookalikeError(f"The model learned {model_kind.name}, not numbers. Pass --label instead of --target.")

    def adopt(
        self, labels: set[str], read_as: LabelKind, classes: Sequence[str], columns: Sequence[str]
    ) -> tuple[LabelKind, dict[str, str]]:
        return self, as_numbers(labels, "The labels")

    def numbered(self, labels: Sequence[str], classes: Sequence[str] = ()) -> Labels:
        distinct, codes = np.unique(np.array(labels, str), return_inverse=True)
        ranges = super().numbered([self.parts(label)[0] for label in distinct.tolist()], classes)
        return Labels(ranges.numbers[codes], ranges.names, self, self.values_of(distinct.tolist())[codes])

    def values_of(self, names: Sequence[str]) -> np.ndarray:
        """Return the number in each label. The name of a range stands for the middle of that range."""
        return np.array([self._centres.get(name, _value_of(name)) for name in names], float)

    def relevance(self, ours: Labels, theirs: Labels) -> np.ndarray:
        distances = np.abs(self._positions(ours.values)[:, None] - self._positions(theirs.values))
        return 1 - distances / np.float32(len(self.ranges))

    def truths(self, labels: Labels, class_count: int) -> np.ndarray:
        """Return an array (N, 2) with the class number of each case's range, and the case's number."""
        return np.column_stack([labels.numbers, labels.values])

    def targets(self, labels: Labels, class_count: int) -> np.ndarray:
        """Return soft targets (N, C) for the ranges, which change smoothly with the number.

        Cross-entropy on such targets is the histogram loss of Imani and White (2018).
        """
        centres = self._positions(self.values_of(labels.names[:class_count]))
        weights = np.exp(-_TARGET_DECAY * (self._positions(labels.values)[:, None] - centres) ** 2) + 1e-30
        return weights / weights.sum(axis=1, keepdims=True)

    def questions(self, truths: np.ndarray) -> list[np.ndarray]:
        return [truths[:, 0].astype(np.int64)]

    def positive_classes(self, texts: Sequence[str], classes: Sequence[str]) -> list[str]:
        raise LookalikeError(Message("An operating point needs classes, and --target learns a number. Leave it out."))

    @classmethod
    def baselines(cls, class_sizes: Sequence[int]) -> list[Baseline]:
        return [Baseline("error_reduction", 0, "always answering the median")]

    @classmethod
    def constant_prediction(cls, per_class: Mapping[str, Mapping[str, Any]]) -> str | None:
        return None

    def card_sentences(self) -> list[str]:
        return [f"The model predicts {self.column} as a number. The ranges serve only to draw batches and to count."]

    def doubts(
        self, texts: list[str], labels: Labels, classes: list[str], held_out: list[np.ndarray | None]
    ) -> list[tuple[str, float, float]]:
        """Doubt a number that lies far from the expected one. The score rises with the distance between the two."""
        if (probabilities := held_out[0]) is None:
            return []
        centres = self._positions(self.values_of(classes))
        expected = probabilities @ centres
        misses = np.abs(self._positions(labels.values) - expected)
        nearby = (probabilities * (np.abs(centres - expected[:, None]) <= 1)).sum(axis=1)
        suggested = np.interp(expected, np.arange(len(self.bounds)), self.bounds)
        limit = max(1, _DOUBTFUL_MISS * np.median(misses))
        scores = 1 - 0.1 ** (misses.astype(float) / limit)
        return [
            (self.rounded(value) if miss > limit else text, float(probability), float(score))
            for text, value, probability, miss, score in zip(texts, suggested, nearby, misses, scores, strict=True)
        ]

    def passing(self, labels: Sequence[str], sign: str, value: str) -> list[str] | None:
        if sign not in ("=", "!=") or folded(value) not in self.ranges:
            return None
        return [label for label in labels if (self.parts(label) == [folded(value)]) == (sign == "=")]

    def choices_meant(self, value: str, choices: Sequence[str], passing: Collection[str]) -> list[str]:
        return [choice for choice in choices if choice == folded(value)]

    def label_choices(self, classes: Iterable[str], labels: Iterable[str]) -> list[str]:
        return []

    def typed_label(self, text: str, table: TableRules) -> str:
        if not self.can_score(text):
            raise LookalikeError(Message(f"Give {self.column} as a plain number, with a point before any decimals."))
        return number_text(_value_of(text))

    def rounded(self, value: float) -> str:
        """Return a number as text, to about a hundredth of the width of a range."""
        digits = max(0, round(2 - math.log10(np.median(np.diff(self.bounds)))))
        return f"{value:z.{digits}f}"

    @cached_property
    def _centres(self) -> dict[str, float]:
        return dict(zip(self.ranges, np.convolve(self.bounds or (0, 0), (0.5, 0.5), "valid").tolist(), strict=True))

    def _positions(self, values: np.ndarray) -> np.ndarray:
        """Return the numbers on a scale on which every range has the width 1, so that a long tail does not dominate."""
        return np.interp(values, self.bounds, np.arange(len(self.bounds))).astype(np.float32)


def as_numbers(cells: Collection[str], what: str) -> dict[str, str]:
    """Return for each cell its number as plain text, or an empty string for a missing value such as `NA`.

    A decimal comma, a unit that all cells share and DICOM ages are understood. Any other cell raises an error, whose
    subject is `what`.
    """
    filled = sorted(cell for cell in cells if not is_missing(cell))
    numbers = {cell: low for cell, (low, high) in as_ranges(filled).items() if low == high and math.isfinite(low)}
    if unread := [repr(cell) for cell in filled if cell not in numbers]:
        raise LookalikeError(
            f"{what} must be numbers of one unit, and these cells are not clearly so: {some_of(unread)}. Correct "
            "them or leave them blank. If the cells are classes, name the column with --label instead of --target."
        )
    return dict.fromkeys(cells, "") | {cell: number_text(number) for cell, number in numbers.items()}


def far_out(labels: Sequence[str]) -> list[str]:
    """Return the distinct labels whose numbers lie far from all others, as a code such as 999 for "unknown" does."""
    values = np.array([value for value in map(_value_of, labels) if not math.isnan(value)])
    low, high = np.quantile(values, [0.1, 0.9]) if len(values) else (0, 0)
    distinct, reach = np.unique(values), _FAR_OUT * (high - low) or np.inf
    # A long tail has no wide gaps, so only the numbers beyond such a gap count.
    islands = np.r_[0, np.cumsum(np.diff(distinct) > reach)][: len(distinct)]
    is_main = (distinct >= low) & (distinct <= high)
    return list(map(number_text, distinct[~np.isin(islands, islands[is_main])].tolist()))


def _value_of(label: str) -> float:
    try:
        value = float(label)
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan
