"""The kind of label that gives each case one class, where the classes have an order."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from lookalike.data.labels.kind import LabelKind, Labels, TableRules, register_kind
from lookalike.data.labels.reporting import Baseline, Wording
from lookalike.data.labels.text import folded
from lookalike.data.quantities import ORDERINGS
from lookalike.errors import LookalikeError, Message, some_of

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
# With this decay, each neighbour of the true grade gets about a tenth of the training target, and others almost none.
_TARGET_DECAY = 2.0


@register_kind
@dataclass(frozen=True)
class Grades(LabelKind):
    """Labels that are ordered grades. Relevance falls linearly from 1 for equal grades to 0 for the two extremes.

    `Labels.values` holds the position of each case's grade in the order.
    """

    grades: tuple[str, ...]
    """The names of all grades, from the lowest to the highest."""

    name = "grades"
    subgroup_metrics = ("kappa", "accuracy", "balanced_accuracy", "auroc", "differential_coverage", "ndcg_at_10")
    wording = Wording(
        noun="grade",
        near_neighbours="come close to the query's grade",
        match="the same grade",
        relevance="The relevance of two images fell linearly with the distance between their grades.",
        unknown_classes="The model cannot name these grades. Such an image still counts for kappa and the mean error.",
        terms={
            "unfamiliar_share": "{usual} For kappa and the mean error, such an image counts as the middle grade.",
            "ndcg_at_10": "{usual} Relevance falls evenly from the same grade to the farthest.",
            "differential_coverage": "Differential: the range of neighbouring grades that cannot be ruled out. It is "
            "meant to hold the true grade at least 90% of the time, for each grade.",
        },
    )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self | None:
        grades = stored.get("grades")
        is_list = isinstance(grades, list | tuple) and all(isinstance(grade, str) for grade in grades)
        return cls(tuple(stored["grades"])) if grades and is_list else None

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"grades": list(self.grades)}

    def data_settings(self) -> dict[str, Any]:
        return {"grades": self.grades}

    def flags(self) -> dict[str, str]:
        return {"--grades": ",".join(self.grades)}

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (self._places.get(_grade_key(name), -1), name))

    def can_score(self, label: str) -> bool:
        return _grade_key(label) in self._places

    def as_grades(self, labels: Iterable[str]) -> dict[str, str]:
        """Return a mapping from each label to its grade, spelt as in `grades`. Raise if a label is not a grade."""
        distinct = set(labels) - {""}
        if strays := sorted(label for label in distinct if not self.can_score(label)):
            raise LookalikeError(
                f"These labels are none of the grades {', '.join(self.grades)}: {some_of(strays)}. "
                "Add them to --grades, or leave those cells blank."
            )
        return {label: self.grades[self._places[_grade_key(label)]] for label in distinct} | {"": ""}

    def adopt(
        self, labels: set[str], read_as: LabelKind, classes: Sequence[str], columns: Sequence[str]
    ) -> tuple[LabelKind, dict[str, str]]:
        return self, self.as_grades(labels)

    def from_codes(self, codes: np.ndarray, names: list[str]) -> Labels:
        spellings = self.as_grades(names)
        return super().from_codes(codes, [spellings[name] for name in names])

    def values_of(self, names: Sequence[str]) -> np.ndarray:
        return np.array([self._places.get(_grade_key(name), 0) for name in names], np.int64)

    def relevance(self, ours: Labels, theirs: Labels) -> np.ndarray:
        return 1 - np.abs(ours.values.astype(np.float32)[:, None] - theirs.values.astype(np.float32)) / self.span

    def targets(self, labels: Labels, class_count: int) -> np.ndarray:
        """Return soft targets (N, C): probabilities that fall with the distance from the true grade."""
        distances = (labels.values[:, None] - self.values_of(labels.names[:class_count])).astype(np.float32)
        weights = np.exp(-_TARGET_DECAY * distances**2) + 1e-30
        return weights / weights.sum(axis=1, keepdims=True)

    def without_gaps(self, possible: np.ndarray) -> np.ndarray:
        """Add to each differential (N, C) the grades that lie between two of its grades."""
        return np.maximum.accumulate(possible, axis=1) & np.maximum.accumulate(possible[:, ::-1], axis=1)[:, ::-1]

    def expected_grade(self, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Return each case's probability-weighted mean grade (N,).

        If the grades' names are rising numbers, the mean is on their scale. Otherwise the grades are counted from 0.
        """
        values = [float(grade) for grade in self.grades if _NUMBER.fullmatch(grade)]
        if len(values) < len(self.grades) or any(low >= high for low, high in pairwise(values)):
            values = list(map(float, range(len(self.grades))))
        return probabilities @ np.array(values)[self.values_of(classes)]

    def class_named(self, name: str, classes: Sequence[str], flag: str) -> str:
        return super().class_named(self.as_grades([name])[name] if self.can_score(name) else name, classes, flag)

    def _selected(self, texts: Sequence[str], classes: Sequence[str]) -> list[str]:
        """Read one grade as that grade or a higher one. A comparison such as `<=1` and a list mean what they say."""
        if len(texts) == 1 and self.can_score(texts[0]):
            return self.passing(classes, ">=", texts[0]) or []
        if len(texts) == 1 and (comparison := re.fullmatch(r"([<>]=?|=)(.+)", texts[0])):
            sign, grade = comparison.groups()
            return super()._selected([grade], classes) if sign == "=" else self.passing(classes, sign, grade) or []
        return super()._selected(texts, classes)

    def deciding(self, shown: Sequence[int], classes: Sequence[str]) -> list[int]:
        """Return the highest grade that any frame shows, which is predicted for the whole clip."""
        return [max(shown)]

    @classmethod
    def baselines(cls, class_sizes: Sequence[int]) -> list[Baseline]:
        if not (usual := super().baselines(class_sizes)):
            return []
        return [Baseline("kappa", 0), replace(usual[0], subject="At the exact grade, the predictions are"), *usual[1:]]

    def card_sentences(self) -> list[str]:
        return [f"The grades are ordered: {', '.join(self.grades)}."]

    def passing(self, labels: Sequence[str], sign: str, value: str) -> list[str] | None:
        if sign not in ORDERINGS:
            return None
        if (bound := self._places.get(_grade_key(value))) is None:
            raise LookalikeError(Message(f"Compare the label with one of the grades {', '.join(self.grades)}."))
        return [
            label
            for label in labels
            if self.can_score(label) and ORDERINGS[sign](self._places[_grade_key(label)], bound)
        ]

    def filter_choices(self, labels: Iterable[str], by_number: Callable[[list[str]], list[str]]) -> list[str]:
        return self.in_order(set(labels))

    def label_choices(self, classes: Iterable[str], labels: Iterable[str]) -> list[str]:
        return list(self.grades)

    def typed_label(self, text: str, table: TableRules) -> str:
        if not self.can_score(text):
            raise LookalikeError(Message(f"Choose one of the grades {', '.join(self.grades)}."))
        return self.as_grades([text])[text]

    @property
    def span(self) -> int:
        """The number of steps from the lowest grade to the highest."""
        return len(self.grades) - 1

    @cached_property
    def _places(self) -> dict[str, int]:
        return {_grade_key(grade): place for place, grade in enumerate(self.grades)}


def checked_grades(grades: Iterable[object] | str) -> tuple[str, ...]:
    """Return the names of the grades, from a list or a comma-separated text.

    Raise unless they are two or more distinct names.
    """
    names = tuple(str(grade).strip() for grade in (grades.split(",") if isinstance(grades, str) else grades))
    if len(names) < 2 or not all(names) or len(set(map(_grade_key, names))) < len(names):
        raise LookalikeError(f"--grades needs two or more different classes, such as 0,1,2,3, not {','.join(names)!r}.")
    return names


def _grade_key(grade: str) -> str:
    """Return a text that is equal for all spellings of a grade. A spreadsheet may store 2 as 2.0, and 0.5 as 0,50."""
    if number := re.fullmatch(r"(-?)(\d*)[.,](\d+)", text := folded(grade)):
        return f"{number[1]}{number[2] or 0}.{number[3].rstrip('0')}".removesuffix(".")
    return re.sub(r"(?<=\d)[.,]0+$", "", text)
