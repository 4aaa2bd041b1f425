"""The kind of a data set's or a model's labels, and how to read an answer of that kind."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
from scipy.special import expit, softmax

from lookalike.data.labels.numbered import UNKNOWN, Findings, Grades, Labels
from lookalike.data.labels.text import NO_FINDING, NO_KNOWN_FINDING, as_text, findings_in, folded, means_absence
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.settings import Settings

ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class LabelKind(Settings):
    """By default each image has one class."""

    findings: bool = False
    grades: tuple[str, ...] = ()
    """All of them, from the lowest."""

    @property
    def name(self) -> str:
        return "findings" if self.findings else "grades" if self.grades else "classes"

    def parts(self, label: str) -> list[str]:
        """The classes that an image with this label is a case of. Having no finding is one, and so is perhaps none."""
        if not (self.findings and label):
            return [label]
        present, unknown = findings_in(label)
        return present or [NO_KNOWN_FINDING if unknown else NO_FINDING]

    def votes(self, labels: Sequence[str]) -> list[tuple[str, float]]:
        """Each class's share of the labels that say whether they have it, from the commonest."""
        counts = Counter(part for label in labels for part in self.parts(label))
        unknown = Counter(name for label in labels if self.findings for name in findings_in(label)[1])
        return [(name, count / (len(labels) - unknown[name])) for name, count in counts.most_common()]

    def named(self, labels: Iterable[str]) -> set[str]:
        """Every class that these labels speak of."""
        distinct = set(labels) - {""}
        return {name for one in distinct for own in findings_in(one) for name in own} if self.findings else distinct

    def classes(self, labels: Iterable[str]) -> list[str]:
        """Those that a model could learn from these labels, in its order."""
        present = {part for label in set(labels) - {""} for part in self.parts(label)}
        return self.in_order(present - {NO_FINDING, NO_KNOWN_FINDING} if self.findings else present)

    def in_order(self, names: Iterable[str]) -> list[str]:
        places = self._places()
        return sorted(names, key=lambda name: (places.get(_key(name), -1), name))

    def can_score(self, label: str) -> bool:
        """A gallery may hold cases without a label, or with one that is no grade."""
        return _key(label) in self._places() if self.grades else bool(label)

    def shown(self, label: str, name_of: Callable[[str], str] = str) -> str:
        return ", ".join(map(name_of, self.parts(label)))

    def respelt(self, label: str, spelling_of: Callable[[str], str]) -> str:
        if not (self.findings and label):
            return spelling_of(label)
        return as_text(*(map(spelling_of, own) for own in findings_in(label)))

    def with_unknown(self, label: str, names: Iterable[str]) -> str:
        """For data that say nothing of these findings."""
        if not (self.findings and label):
            return label
        present, unknown = findings_in(label)
        return as_text(present, [*unknown, *names])

    def toggled(self, label: str, finding: str) -> str:
        present, unknown = findings_in(label)
        return as_text(set(present) ^ {finding}, unknown)

    def passing(self, labels: Sequence[str], sign: str, value: str) -> list[str] | None:
        """Those that pass a filter such as `!=Edema` or `>=mild`. None if it is one like that of any other column."""
        if self.grades and sign in ORDERINGS:
            if (bound := (places := self._places()).get(_key(value))) is None:
                raise LookalikeError(Message(f"Compare the label with one of the grades {', '.join(self.grades)}."))
            return [one for one in labels if _key(one) in places and ORDERINGS[sign](places[_key(one)], bound)]
        if not (self.findings and value):
            return None
        if sign in ORDERINGS:
            raise LookalikeError(Message("Findings have no order. Filter them with label=NAME or label!=NAME."))
        wanted = {folded(name) for name in self.parts(value)}
        if sign == "=":
            return [one for one in labels if one and wanted <= set(map(folded, self.parts(one)))]
        return [one for one in labels if one and not wanted & set(map(folded, self.parts(one) + findings_in(one)[1]))]

    def as_grades(self, labels: Iterable[str]) -> dict[str, str]:
        """Each label in the spelling of its grade."""
        places, distinct = self._places(), set(labels) - {""}
        if strays := sorted(label for label in distinct if _key(label) not in places):
            raise LookalikeError(
                f"These labels are none of the grades {', '.join(self.grades)}: {some_of(strays)}. "
                "Add them to --grades, or leave those cells blank."
            )
        return {label: self.grades[places[_key(label)]] for label in distinct} | {"": ""}

    def numbered(self, labels: Sequence[str], classes: Sequence[str] = ()) -> Labels:
        """`classes` are a model's."""
        if self.findings:
            return _numbered_findings(labels, classes, self.named(labels))
        names = [*classes, *self.in_order(set(labels) - set(classes))]
        places = {name: number for number, name in enumerate(names)}
        numbers = np.array([places[label] for label in labels], np.int64)
        if not self.grades:
            return Labels(numbers, names)
        return Grades(numbers, names, tuple(self.places_of(names).tolist()), len(self.grades) - 1)

    def places_of(self, names: Sequence[str]) -> np.ndarray:
        places = self._places()
        return np.array([places.get(_key(name), 0) for name in names])

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        """(N, C). Those of findings need not sum to 1."""
        return expit(logits) if self.findings else softmax(logits, axis=1)

    def said(self, probabilities: np.ndarray) -> np.ndarray:
        """(N, C) whether the answer names each class: the likeliest, or every finding that is likelier than not."""
        if self.findings:
            return probabilities > 0.5
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])

    def label_of(self, names: Sequence[str]) -> str:
        """Of an image with these findings or this class, or of a case whose frames show these classes."""
        return as_text(names) if self.findings else "|".join(names)

    def differential(self, probabilities: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        """(N, C) whether each class cannot be ruled out. No grade between two possible ones can."""
        if self.findings:
            return (probabilities >= thresholds) | self.said(probabilities)
        is_likeliest = probabilities == probabilities.max(axis=1, keepdims=True)
        return self.without_gaps((probabilities >= thresholds) | is_likeliest)

    def without_gaps(self, possible: np.ndarray) -> np.ndarray:
        """(N, C) with every grade added that lies between two possible grades."""
        if not self.grades:
            return possible
        return np.maximum.accumulate(possible, axis=1) & np.maximum.accumulate(possible[:, ::-1], axis=1)[:, ::-1]

    def deciding(self, shown: Sequence[int], classes: Sequence[str]) -> list[int]:
        """Of the classes that different frames of a case show, by number, those that the case as a whole is given.

        That is the highest grade, or every class but one such as "normal", which only says that a frame shows nothing.
        """
        if self.grades:
            return [max(shown)]
        return [number for number in shown if not means_absence(classes[number], classes)] or list(shown)

    def expected_grade(self, probabilities: np.ndarray, classes: Sequence[str]) -> np.ndarray | None:
        """(N,) in the grades' own numbers, if they are rising ones. Else they count 0, 1, 2 and so on."""
        if not self.grades:
            return None
        values = [float(grade) for grade in self.grades if _NUMBER.fullmatch(grade)]
        if len(values) < len(self.grades) or any(low >= high for low, high in pairwise(values)):
            values = list(map(float, range(len(self.grades))))
        return probabilities @ np.array(values)[self.places_of(classes)]

    def _places(self) -> dict[str, int]:
        return {_key(grade): place for place, grade in enumerate(self.grades)}


def checked_grades(grades: Iterable[object] | str) -> tuple[str, ...]:
    names = tuple(str(one).strip() for one in (grades.split(",") if isinstance(grades, str) else grades))
    if len(names) < 2 or not all(names) or len(set(map(_key, names))) < len(names):
        raise LookalikeError(f"--grades needs two or more different classes, such as 0,1,2,3, not {','.join(names)!r}.")
    return names


def _key(grade: str) -> str:
    """A spreadsheet may store 2 as 2.0 or 2,0."""
    return re.sub(r"(?<=\d)[.,]0+$", "", folded(grade))


def _numbered_findings(labels: Sequence[str], classes: Sequence[str], named: set[str]) -> Findings:
    names = [*classes, NO_FINDING, *sorted(named - set(classes))]
    places, (distinct, rows) = {name: n for n, name in enumerate(names)}, np.unique(labels, return_inverse=True)
    marks = np.zeros((len(distinct), len(names)), np.int8)
    for own, label in zip(marks, distinct.tolist(), strict=True):
        present, unknown = findings_in(label)
        own[[places[name] for name in present]] = 1
        own[len(classes)] = 0 if present else UNKNOWN if unknown else 1
        own[[places[name] for name in unknown] if label else slice(None)] = UNKNOWN
    counts = np.bincount(rows, minlength=len(distinct)) @ (marks == 1)
    rarest = np.where(marks == 1, counts, np.inf).argmin(axis=1)
    return Findings(np.where((marks == 1).any(axis=1), rarest, len(classes))[rows], names, marks[rows], len(classes))
