"""Labelling a gallery's cases: edits, their undoing, doubtful labels, and which cases to label next."""

import csv
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from unicodedata import category, normalize

import numpy as np
from lancedb.expr import col

from lookalike.data.labels import LabelKind
from lookalike.data.labels.text import NO_FINDING
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import split_samples
from lookalike.data.tables.findings import listed_findings, surely_several
from lookalike.data.tables.ids import spelling_key
from lookalike.data.tables.reader import SPREADSHEET_ERROR
from lookalike.errors import LookalikeError, Message
from lookalike.gallery.edited import EditedGallery, LabelTable, label_table
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.store import GalleryCase, NoSuchCase, case_id, matrix
from lookalike.inference.description import Description
from lookalike.storage.label_log import Edit
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import read_csv

# --- Which labels the page accepts: those that the table reader gives back unchanged, beside the run's other labels.

_LONGEST_NAME = 200


def accepted_label(
    text: str, kind: LabelKind, of_data: Sequence[str], in_use: Collection[str], earlier: Collection[str]
) -> str:
    """The label in the spelling that the run has for it. An empty text gives an empty label.

    Args:
        text: What the user typed.
        kind: The kind of the run's labels.
        of_data: The classes or findings that came from the run's data. The first spelling of each wins.
        in_use: The labels that cases have now.
        earlier: The labels of all edits, which an undo may bring back.
    """
    if not (text := " ".join(normalize("NFC", text).split())):
        return ""
    if max(map(len, text.split("|"))) > _LONGEST_NAME or any(category(one) in ("Cc", "Cs") for one in text):
        raise LookalikeError(Message(f"A label is plain text of up to {_LONGEST_NAME} characters."))
    return kind.typed_label(text, _TableRules(of_data, [*of_data, *sorted(kind.named(in_use))], earlier))


class _TableRules:
    """The checks of `TableRules`. A name from the run's data needs none, since the reader has already given it."""

    def __init__(self, of_data: Sequence[str], known: Sequence[str], earlier: Collection[str]) -> None:
        self._of_data, self._others = set(of_data), {*known, *earlier}
        self._spellings = {spelling_key(name): name for name in reversed(known)}

    def spelling_of(self, name: str) -> str:
        if (spelt := self._spellings.setdefault(spelling_key(name), name)) not in self._of_data:
            _check_name(spelt)
        return spelt

    def check_class(self, name: str) -> None:
        if name in self._of_data:
            return
        others = self._others - {"", name}
        if mixtures := sorted(surely_several({name, *others}) - surely_several(others)):
            raise LookalikeError(
                Message(
                    f"With this class, a table would read {mixtures[0]!r} as several findings, since its parts are "
                    "classes too. Give a mixture a name of its own, such as a_with_b."
                )
            )

    def check_findings(self, label: str, names: Iterable[str]) -> None:
        if new_names := sorted(set(names) - self._of_data):
            # Two sound names can still read as a list together, as "[a" and "b]" do.
            for cell in (*new_names, label):
                _check_finding(cell)


def _check_name(name: str) -> None:
    if not spelling_key(name):
        raise LookalikeError(Message("That name has only invisible characters. Type it again."))
    if SPREADSHEET_ERROR.fullmatch(name):
        raise LookalikeError(Message(f"In a table, {name} is a spreadsheet's error and counts as blank. Rename it."))
    if name == "set()" or (name[0] in "[({" and name[-1] in "])}"):
        raise LookalikeError(Message(f"In a table, {name} would be read as a list. Leave out the outer brackets."))


def _check_finding(cell: str) -> None:
    with suppress(LookalikeError):
        # The second cell keeps the reader from taking findings called 0 and 1 for a column of marks.
        if listed_findings({cell, NO_FINDING}, DataSettings(source=".", label_separator="|"))[cell] == cell:
            return
    raise LookalikeError(
        Message(
            f"A table would not give {cell!r} back as it is, but as a number, a list or an unknown value. "
            f"Choose another name. For a case without findings, say {NO_FINDING}."
        )
    )


# --- Which unlabelled cases a label would teach most: those that stand for many others which no label covers yet.

# Chosen on validation images, with benchmarks/suggestions.py.
_DIRECTIONS, _KERNEL_WIDTH, _INVERSE_PENALTY, _RARITY = 64, 0.3, 10, 2


def most_useful(vectors: np.ndarray, classes: Sequence[Sequence[str]], count: int) -> list[int]:
    """Rows of `vectors` (N, D), among those without `classes`. Each is the one that then covers most."""
    points, is_labelled = _along_main_directions(vectors), np.array([bool(own) for own in classes])
    candidates = np.flatnonzero(~is_labelled)
    needs = _needs(points, classes, candidates)
    kernel = _kernel(points[candidates], points[candidates])
    covered = _kernel(points[candidates], points[is_labelled]).max(axis=1, initial=0)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        # A cover only rises, so the kernel can be overwritten.
        gains = (np.maximum(kernel, covered, out=kernel) @ needs) - covered @ needs
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        covered = kernel[best].copy()
    return candidates[chosen].tolist()


def _along_main_directions(vectors: np.ndarray) -> np.ndarray:
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    points = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -_DIRECTIONS:]
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.exp((first @ second.T - 1) / _KERNEL_WIDTH)


def _needs(points: np.ndarray, classes: Sequence[Sequence[str]], candidates: np.ndarray) -> np.ndarray:
    """How much covering each candidate is worth: most if its class is in doubt, and perhaps one with few labels."""
    from sklearn.linear_model import LogisticRegression

    rows, names = [row for row, own in enumerate(classes) for _ in own], [name for own in classes for name in own]
    _, numbers, counts = np.unique(names, return_inverse=True, return_counts=True)
    if len(counts) < 2 or not len(candidates):
        return np.ones(len(candidates), np.float32)
    # It warns of slow convergence and of many classes for few labels. Neither matters to a ranking.
    with warnings.catch_warnings(action="ignore"):
        probe = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced").fit(points[rows], numbers)
    probabilities = probe.predict_proba(points[candidates])
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    needs = (1 - (first - second)) * (probabilities @ (1 / counts)) ** _RARITY
    return (needs / needs.max(initial=1e-30)).astype(np.float32)


# --- Labelling a gallery's cases: edits and their undoing, doubts to review, and what to label next.

_MOST_SUGGESTED = 100
_MOST_CANDIDATES, _MOST_LEARNED_FROM = 3000, 2000


@dataclass(frozen=True)
class Doubt:
    case: GalleryCase
    suggested: str
    score: float


class Labelling:
    def __init__(self, run: RunFolder, gallery: EditedGallery, model: Description) -> None:
        self._run, self._gallery, self._log, self._model = run, gallery, gallery.log, model
        self._kind, self._memo = model.label_kind, Memo()

    def choices(self) -> list[str]:
        return self._kind.label_choices(self._model.classes, self.counts())

    def counts(self) -> dict[str, int]:
        """How many cases have each label. Those without one count under ""."""

        def counted() -> dict[str, int]:
            return dict(Counter(self._gallery.select(["label"])["label"].to_pylist()).most_common())

        return self._memo.get("counts", self._gallery.state, counted)

    def edited(self) -> dict[str, str]:
        return self._gallery.edited()

    def label(self, ids: Sequence[str], text: str) -> Edit:
        """An empty text takes the label away."""

        def labels(cases: list[GalleryCase]) -> list[str]:
            return [self._accepted(text, replaced=cases)] * len(cases)

        return self._edit(ids, labels)

    def mark(self, ids: Sequence[str], finding: str, present: bool) -> Edit:
        """Each case keeps its other findings. Of one that had no label, they are unknown."""
        self._kind.check_can_mark(finding)

        def labels(cases: list[GalleryCase]) -> list[str]:
            choices = self.choices()
            name = finding if finding in choices and not present else self._accepted(finding)
            return [self._kind.marked(case.label, name, present, choices) for case in cases]

        return self._edit(ids, labels)

    def undo(self, number: int | None = None) -> Edit:
        return self._log.undo(number)

    def history(self, count: int = 20) -> list[Edit]:
        """The edits that stand, from the latest."""
        return self._log.edits()[::-1][:count]

    def doubts(self, count: int = 50) -> list[Doubt] | None:
        """Those of the last audit that nobody has answered. None if no audit knows the cases as they lie now."""
        if not (file := self._run.audit / "labels.csv").exists():
            return None
        try:
            rows = [(case_id(r["path"]), r["label"], r["suggested"], float(r["score"])) for r in read_csv(file)]
        except (OSError, csv.Error, KeyError, ValueError, AttributeError) as error:
            raise LookalikeError(Message("The audit's table is damaged. Run `lookalike audit` again.")) from error
        stored = self._gallery.select(["id", "label"]).to_pydict()
        labels = dict(zip(stored["id"], stored["label"], strict=True))
        if rows and not any(one in labels for one, *_ in rows):
            return None
        edited = self.edited()
        doubts = {
            one: (suggested, score)
            for one, label, suggested, score in rows
            if suggested != label == labels.get(one) and one not in edited
        }
        return [Doubt(case, *doubts[case.id]) for case in self._gallery.cases(list(doubts)[:count])]

    def suggestions(self, count: int = 10, skip: Iterable[str] = ()) -> list[GalleryCase]:
        """Unlabelled cases, the most useful first. A sample of them is weighed, so that the time stays the same."""
        if not 1 <= count <= _MOST_SUGGESTED:
            raise LookalikeError(Message(f"Ask for 1 to {_MOST_SUGGESTED} cases to label."))
        # An id is a hash, so the first are a random sample.
        cases, passed_over = self._gallery.select(["id", "label"]).sort_by("id").to_pydict(), set(skip)
        labels = dict(zip(cases["id"], cases["label"], strict=True))
        candidates = [one for one, label in labels.items() if not label and one not in passed_over][:_MOST_CANDIDATES]
        if not candidates:
            return []
        known = _of_each_label(labels, _MOST_LEARNED_FROM)
        rows = self._gallery.stored(["id", "vector"], col("id").isin(candidates + known)).sort_by("id")
        ids = rows["id"].to_pylist()
        classes = [self._kind.parts(labels[one]) if labels[one] else [] for one in ids]
        chosen = most_useful(matrix(rows["vector"]), classes, count)
        return self._gallery.cases([ids[row] for row in chosen])

    def table(self) -> LabelTable:
        return label_table(self._run, self._gallery, self._model)

    def _edit(self, ids: Sequence[str], labels_for: Callable[[list[GalleryCase]], list[str]]) -> Edit:
        """`labels_for` runs under the log's lock, so two tabs cannot give a new class two spellings."""

        def labels() -> dict[str, str]:
            if len(cases := self._gallery.cases(ids)) < len(ids):
                raise NoSuchCase
            return {case.picture: label for case, label in zip(cases, labels_for(cases), strict=True)}

        if not ids:
            raise LookalikeError(Message("Choose at least one case to label."))
        return self._log.add(labels)

    def _accepted(self, text: str, replaced: Sequence[GalleryCase] = ()) -> str:
        """The labels of the `replaced` cases do not decide the spelling, so that a typing error can be corrected."""
        in_use = Counter(self.counts()) - Counter(case.label for case in replaced)
        earlier = [label for edit in self._log.edits() for label in edit.labels]
        return accepted_label(text, self._kind, self._names_in_data(), in_use, earlier)

    def _names_in_data(self) -> list[str]:
        """The model's classes first. The table of labels also holds the labels of validation and test images."""

        def names() -> list[str]:
            stored = self._gallery.stored(["label"])["label"].unique().to_pylist()
            labels = {*stored, *(case.label for case in split_samples(self._run.split))}
            return [*self._model.classes, *sorted(self._kind.named(labels))]

        return self._memo.get("names", self._gallery.version, names)


def _of_each_label(labels: dict[str, str], count: int) -> list[str]:
    """Up to `count` ids of labelled cases, a label at a time in turn, so that the rare ones are all among them."""
    seen, ranks = Counter[str](), {}
    for one, label in labels.items():
        if label:
            ranks[one], seen[label] = seen[label], seen[label] + 1
    return sorted(ranks, key=ranks.__getitem__)[:count]
