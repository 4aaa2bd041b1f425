"""One class for each case, where the classes have an order."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from lookalike.data.labels.kind import ORDERINGS, LabelKind, Labels, TableRules, register_kind
from lookalike.data.labels.reporting import Baseline, Wording
from lookalike.data.labels.text import folded
from lookalike.errors import LookalikeError, Message, some_of

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
# A grade's neighbours each get a tenth of its target, and the other grades next to nothing.
_FALL_OF_A_TARGET = 2.0


@register_kind
@dataclass(frozen=True)
class Grades(LabelKind):
    """Relevance falls evenly from 1 for the same grade to 0 between the lowest and the highest grade.

    `Labels.values` holds the place of each case's grade in the order.
    """

    grades: tuple[str, ...]
    """All grades, from the lowest."""

    name = "grades"
    subgroup_metrics = ("kappa", "accuracy", "balanced_accuracy", "auroc", "differential_coverage", "ndcg_at_10")
    wording = Wording(
        noun="grade",
        near_neighbours="come close to the query's grade",
        match="the same grade",
        relevance="The relevance of two images fell linearly with the distance between their grades.",
        unknown_classes="The model cannot name these. Such an image still counts for kappa and the mean error.",
        terms={
            "unfamiliar_share": "{usual} For kappa and the mean error it has the middle grade.",
            "ndcg_at_10": "{usual} Relevance falls evenly from the same grade to the farthest.",
            "differential_coverage": "Differential: the run of neighbouring grades that cannot be ruled out. It is "
            "meant to hold the true one at least 90% of the time, for each grade.",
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
        return sorted(names, key=lambda name: (self._places.get(_key(name), -1), name))

    def can_score(self, label: str) -> bool:
        return _key(label) in self._places

    def as_grades(self, labels: Iterable[str]) -> dict[str, str]:
        """Each label in the spelling of its grade. Raises if a label is not a grade."""
        distinct = set(labels) - {""}
        if strays := sorted(label for label in distinct if not self.can_score(label)):
            raise LookalikeError(
                f"These labels are none of the grades {', '.join(self.grades)}: {some_of(strays)}. "
                "Add them to --grades, or leave those cells blank."
            )
        return {label: self.grades[self._places[_key(label)]] for label in distinct} | {"": ""}

    def adopt(
        self, labels: set[str], read_as: LabelKind, classes: Sequence[str], columns: Sequence[str]
    ) -> tuple[LabelKind, dict[str, str]]:
        return self, self.as_grades(labels)

    def from_codes(self, codes: np.ndarray, names: list[str]) -> Labels:
        spellings = self.as_grades(names)
        return super().from_codes(codes, [spellings[name] for name in names])

    def values_of(self, names: Sequence[str]) -> np.ndarray:
        return np.array([self._places.get(_key(name), 0) for name in names], np.int64)

    def relevance(self, ours: Labels, theirs: Labels) -> np.ndarray:
        return 1 - np.abs(ours.values.astype(np.float32)[:, None] - theirs.values.astype(np.float32)) / self.span

    def targets(self, labels: Labels, class_count: int) -> np.ndarray:
        """(N, C) probabilities that fall with the distance from the true grade."""
        distances = (labels.values[:, None] - self.values_of(labels.names[:class_count])).astype(np.float32)
        weights = np.exp(-_FALL_OF_A_TARGET * distances**2) + 1e-30
        return weights / weights.sum(axis=1, keepdims=True)

    def without_gaps(self, possible: np.ndarray) -> np.ndarray:
        """No grade between two possible grades can be ruled out."""
        return np.maximum.accumulate(possible, axis=1) & np.maximum.accumulate(possible[:, ::-1], axis=1)[:, ::-1]

    def expected_grade(self, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """It is on the scale of the grades' names if those are rising numbers. Otherwise the grades count from 0."""
        values = [float(grade) for grade in self.grades if _NUMBER.fullmatch(grade)]
        if len(values) < len(self.grades) or any(low >= high for low, high in pairwise(values)):
            values = list(map(float, range(len(self.grades))))
        return probabilities @ np.array(values)[self.values_of(classes)]

    def deciding(self, shown: Sequence[int], classes: Sequence[str]) -> list[int]:
        """A case is given the highest grade that its frames show."""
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
        if (bound := self._places.get(_key(value))) is None:
            raise LookalikeError(Message(f"Compare the label with one of the grades {', '.join(self.grades)}."))
        return [one for one in labels if self.can_score(one) and ORDERINGS[sign](self._places[_key(one)], bound)]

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
        return {_key(grade): place for place, grade in enumerate(self.grades)}


def checked_grades(grades: Iterable[object] | str) -> tuple[str, ...]:
    names = tuple(str(one).strip() for one in (grades.split(",") if isinstance(grades, str) else grades))
    if len(names) < 2 or not all(names) or len(set(map(_key, names))) < len(names):
        raise LookalikeError(f"--grades needs two or more different classes, such as 0,1,2,3, not {','.join(names)!r}.")
    return names


def _key(grade: str) -> str:
    """Equal for two spellings of a grade. A spreadsheet may store 2 as 2.0 or 2,0."""
    return re.sub(r"(?<=\d)[.,]0+$", "", folded(grade))
