"""The kind of label that gives each case one class, with no relation between the classes."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lookalike.data.labels.kind import LabelKind, Labels, TableRules, register_kind
from lookalike.data.labels.reporting import Wording
from lookalike.data.quantities import as_ranges, is_missing
from lookalike.errors import LookalikeError, Message

# If there are more numbered classes than this, the numbers are probably ids and not grades.
_MOST_GRADES_TO_SUGGEST = 11
# If there are more than this, the numbers may be a quantity such as an age.
_MOST_NUMBERED_CLASSES = 20
_WORDS_FOR_CLASSES = {"class", "classid", "category", "code", "id", "index", "idx", "identity", "species"}
_NEUTRAL_WORDS = {"label", "labels", "target", "y"}


@register_kind
@dataclass(frozen=True)
class Classes(LabelKind):
    """Labels that are unrelated classes: two cases are relevant to each other only if they have the same class.

    Data without labels have this kind too.
    """

    name = "classes"
    is_graded = False
    search_metric = "balanced_recall_at_1"
    relevance_metrics = ()
    comparison_metrics = ("balanced_recall_at_1", "recall_at_1", "nmi", "balanced_accuracy", "auroc", "accuracy")
    subgroup_metrics = (
        *("accuracy", "balanced_accuracy", "auroc", "differential_coverage"),
        *("recall_at_1", "balanced_recall_at_1"),
    )
    opening_templates = ("opening_accuracy.html", "opening_recall.html")
    wording = Wording(
        noun="class",
        match="the same class",
        unknown_classes="The model never learned these classes, so their images count only in the share of "
        "unfamiliar images.",
        unrelated_case=" A perfect match in the learned part alone gives {:.2f}, so two images of one class can score "
        "that much without looking alike. A higher score needs a similar appearance too.",
    )

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self | None:
        return None if any(stored.values()) else cls()

    def advice(self, labels: Iterable[str]) -> list[str]:
        classes = self.named(labels)
        numbers = list(map(str, range(len(classes))))
        if not 2 < len(classes) <= _MOST_GRADES_TO_SUGGEST or classes != set(numbers):
            return []
        return [
            f"The classes are the numbers 0 to {numbers[-1]}. If they are ordered, pass --grades {','.join(numbers)}."
        ]

    def check_is_meant(self, labels: Iterable[str], column: str) -> None:
        """Refuse many different numbers, unless they are whole and the column's title says that they name classes."""
        classes = sorted(label for label in self.named(labels) if not is_missing(label))
        numbers = [low for low, high in as_ranges(classes).values() if low == high]
        if len(numbers) <= max(_MOST_NUMBERED_CLASSES, 0.9 * len(classes)):
            return
        words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column).casefold()))
        # Under a title that says nothing, only a count from 0 or 1 with few gaps is taken for the numbers of classes.
        is_count = min(numbers) in (0, 1) and max(numbers) < 1.05 * len(numbers)
        if all(map(str.isdecimal, classes)) and (words & _WORDS_FOR_CLASSES or (words & _NEUTRAL_WORDS and is_count)):
            return
        raise LookalikeError(
            f"The column {column} holds {len(numbers):,} different numbers. To learn it as a quantity, pass --target "
            f"{shlex.quote(column)} instead of --label. If each number names a class, add --no-numbers."
        )

    def check_can_hold_out_classes(self) -> None:
        """Do nothing: classes are unrelated, so any of them can be kept out of training."""

    def adopt(
        self, labels: set[str], read_as: LabelKind, classes: Sequence[str], columns: Sequence[str]
    ) -> tuple[LabelKind, dict[str, str]]:
        """Leave the labels as they were read, since any text can be a class."""
        return read_as, {}

    def from_codes(self, codes: np.ndarray, names: list[str]) -> Labels:
        """Keep the caller's order of classes, so that classes which are numbers are not sorted as text."""
        return Labels(codes, names, self, codes)

    def relevance(self, ours: Labels, theirs: Labels) -> np.ndarray:
        return self.matches(ours, theirs).astype(np.float32)

    def typed_label(self, text: str, table: TableRules) -> str:
        if "|" in text:
            raise LookalikeError(Message("Each case has one class here, so a label cannot hold a bar (|)."))
        table.check_class(name := table.spelling_of(text))
        return name
