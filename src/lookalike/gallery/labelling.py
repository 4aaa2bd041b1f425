"""Labelling a gallery's cases: editing and undoing labels, reviewing doubtful labels, and choosing what to label."""

import csv
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple
from unicodedata import category, normalize

import numpy as np
from lancedb.expr import col

from lookalike.data.labels import LabelKind
from lookalike.data.labels.text import NO_FINDING
from lookalike.data.settings import DataSettings
from lookalike.data.split_file import iter_split_cases
from lookalike.data.tables.findings import listed_findings, surely_several
from lookalike.data.tables.ids import spelling_key
from lookalike.data.tables.reader import SPREADSHEET_ERROR
from lookalike.errors import LookalikeError, Message, counted
from lookalike.gallery.edited import EditedGallery, LabelTable, label_table
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.store import GalleryCase, NoSuchCase, case_id, matrix
from lookalike.inference.description import Description
from lookalike.storage.label_log import Edit
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import read_csv

_LONGEST_NAME = 200


# The parameters of `most_useful`, which were chosen on validation images with benchmarks/suggestions.py.
_DIRECTIONS, _KERNEL_WIDTH, _INVERSE_PENALTY, _RARITY = 64, 0.3, 10, 2


_MOST_SUGGESTED = 100
_MOST_CANDIDATES, _MOST_LEARNED_FROM = 3000, 2000


@dataclass(frozen=True)
class Doubt:
    """A case whose label the audit suspects is wrong, with the label that the audit suggests and the audit's score."""

    case: GalleryCase
    suggested: str
    score: float


class Change(NamedTuple):
    """What one edit did to one case."""

    case_id: str
    old: str
    new: str


class LabelsInTheWay(LookalikeError):
    """An edit was refused, since it would replace labels. `labels` counts the cases that have each of those."""

    def __init__(self, labels: Counter[str], unlabelled: int) -> None:
        super().__init__(Message(f"This would replace the label of {counted(labels.total(), 'case')}."))
        self.labels, self.unlabelled = labels, unlabelled


IfLabelled = Literal["replace", "keep", "refuse"]


class Labelling:
    """The labelling operations that the web page offers for one run's gallery."""

    def __init__(self, run: RunFolder, gallery: EditedGallery, model: Description) -> None:
        self._run, self._gallery, self._log, self._model = run, gallery, gallery.log, model
        self._kind, self._memo = model.label_kind, Memo()

    def choices(self) -> list[str]:
        return self._kind.label_choices(self._model.classes, self.counts())

    def counts(self) -> dict[str, int]:
        """Return the number of cases with each label. Unlabelled cases are counted under the empty string."""

        def by_label() -> dict[str, int]:
            return dict(Counter(self._gallery.select(["label"])["label"].to_pylist()).most_common())

        return self._memo.get("counts", self._gallery.state, by_label)

    def edited(self) -> dict[str, str]:
        return self._gallery.edited()

    def label(self, ids: Sequence[str], text: str, if_labelled: IfLabelled = "replace") -> Edit:
        """Give the cases with these ids the label that the user typed. An empty text removes their label.

        `if_labelled` says what happens if a case has another label already: that label is replaced, or it is kept, or
        the whole edit is refused.
        """

        def labels(cases: list[GalleryCase]) -> dict[str, str]:
            if if_labelled == "keep" and not (cases := [case for case in cases if not case.label]):
                raise LookalikeError(Message("All of these cases have a label already."))
            label = self._accepted(text, replaced=cases)
            others = Counter(case.label for case in cases if case.label not in ("", label))
            if others and if_labelled == "refuse":
                raise LabelsInTheWay(others, sum(not case.label for case in cases))
            return {case.picture: label for case in cases}

        return self._edit(ids, labels)

    def mark(self, ids: Sequence[str], finding: str, present: bool) -> Edit:
        """Record one finding as present or absent in each of the cases with these ids.

        A case keeps its other findings. If a case had no label, its other findings are recorded as unknown.
        """
        self._kind.check_can_mark(finding)

        def labels(cases: list[GalleryCase]) -> dict[str, str]:
            choices = self.choices()
            name = finding if finding in choices and not present else self._accepted(finding)
            return {case.picture: self._kind.marked(case.label, name, present, choices) for case in cases}

        return self._edit(ids, labels)

    def undo(self, number: int | None = None) -> Edit:
        return self._log.undo(number)

    def redo(self, undone: Edit) -> Edit:
        """Make an edit that was undone again, for those of its images that are still in the gallery."""

        def labels() -> dict[str, str]:
            present = self._stored_cases(list(wanted := undone.by_digest()))
            if any(edit.number > undone.number and wanted.keys() & edit.by_digest() for edit in self._log.edits()):
                raise LookalikeError(Message("A later edit has changed some of these cases, so this one stays undone."))
            if not (kept := {picture: label for picture, label in wanted.items() if picture in present}):
                raise NoSuchCase
            return kept

        return self._log.add(labels)

    def history(self, count: int | None = 20) -> list[Edit]:
        """Return up to `count` label edits that have not been undone, the latest first."""
        return self._log.edits()[::-1][:count]

    def changes(self) -> dict[int, list[Change]]:
        """Return the changes that each edit made to the gallery's cases, by the edit's number."""

        def replayed() -> dict[int, list[Change]]:
            stored, current, changes = self._stored_cases(list(self._log.labels())), dict[str, str](), {}
            for edit in self._log.edits():
                given = edit.by_digest()
                changes[edit.number] = [
                    Change(stored_id, current.get(picture, stored_label), label)
                    for picture, label in given.items()
                    for stored_id, stored_label in stored.get(picture, ())
                ]
                current |= given
            return changes

        return self._memo.get("changes", self._gallery.state, replayed)

    def doubts(self, count: int = 50) -> list[Doubt] | None:
        """Return up to `count` cases whose label the last audit doubted, and that nobody has relabelled since.

        The result is None if there is no audit, or if none of its paths is in the gallery, as after the files were
        moved.
        """
        if not (file := self._run.audit / "labels.csv").exists():
            return None
        try:
            rows = [
                (case_id(row["path"]), row["label"], row["suggested"], float(row["score"])) for row in read_csv(file)
            ]
        except (OSError, csv.Error, KeyError, ValueError, AttributeError) as error:
            raise LookalikeError(Message("The audit's table is damaged. Run `lookalike audit` again.")) from error
        stored = self._gallery.select(["id", "label"]).to_pydict()
        labels = dict(zip(stored["id"], stored["label"], strict=True))
        if rows and not any(audited_id in labels for audited_id, *_ in rows):
            return None
        edited = self.edited()
        doubts = {
            audited_id: (suggested, score)
            for audited_id, label, suggested, score in rows
            if suggested != label == labels.get(audited_id) and audited_id not in edited
        }
        return [Doubt(case, *doubts[case.id]) for case in self._gallery.cases(list(doubts)[:count])]

    def suggestions(self, count: int = 10, skip: Iterable[str] = ()) -> list[GalleryCase]:
        """Return `count` unlabelled cases to label next, the most useful first, leaving out the ids in `skip`.

        Only a sample of the unlabelled cases is considered, so that a larger gallery takes no longer.
        """
        if not 1 <= count <= _MOST_SUGGESTED:
            raise LookalikeError(Message(f"Ask for 1 to {_MOST_SUGGESTED} cases to label."))
        # An id is a hash, so the cases that come first in the order of their ids are a random sample.
        cases, skipped = self._gallery.select(["id", "label"]).sort_by("id").to_pydict(), set(skip)
        labels = dict(zip(cases["id"], cases["label"], strict=True))
        candidates = [key for key, label in labels.items() if not label and key not in skipped][:_MOST_CANDIDATES]
        if not candidates:
            return []
        known = _of_each_label(labels, _MOST_LEARNED_FROM)
        rows = self._gallery.stored(["id", "vector"], col("id").isin(candidates + known)).sort_by("id")
        ids = rows["id"].to_pylist()
        classes = [self._kind.parts(labels[key]) if labels[key] else [] for key in ids]
        chosen = most_useful(matrix(rows["vector"]), classes, count)
        return self._gallery.cases([ids[row] for row in chosen])

    def table(self) -> LabelTable:
        return label_table(self._run, self._gallery, self._model)

    def _stored_cases(self, pictures: list[str]) -> dict[str, list[tuple[str, str]]]:
        """Return the ids and the unedited labels of the cases that each of these keys of the log stands for."""
        gallery, cases = self._gallery, dict[str, list[tuple[str, str]]]()
        rows = gallery.stored(
            ["id", "digest", "label"], gallery.among("digest", pictures) | gallery.among("id", pictures)
        )
        for row in rows.to_pylist():
            cases.setdefault(row["digest"] or row["id"], []).append((row["id"], row["label"]))
        return cases

    def _edit(self, ids: Sequence[str], labels_for: Callable[[list[GalleryCase]], dict[str, str]]) -> Edit:
        """Log one edit of the cases with these ids, whose new labels `labels_for` returns by their `picture`.

        `labels_for` runs under the log's lock, so that two browser tabs cannot give a new class two different
        spellings.
        """

        def labels() -> dict[str, str]:
            if len(cases := self._gallery.cases(ids)) < len(ids):
                raise NoSuchCase
            return labels_for(cases)

        if not ids:
            raise LookalikeError(Message("Choose at least one case to label."))
        return self._log.add(labels)

    def _accepted(self, text: str, replaced: Sequence[GalleryCase] = ()) -> str:
        """Check a typed label, and return it in the spelling that the run already uses.

        The current labels of the `replaced` cases do not decide the spelling, so that a typing error can be corrected.
        """
        in_use = Counter(self.counts()) - Counter(case.label for case in replaced)
        earlier = [label for edit in self._log.edits() for label in edit.labels]
        return _accepted_label(text, self._kind, self._names_in_data(), in_use, earlier)

    def _names_in_data(self) -> list[str]:
        """Return the class names that came from the run's data, with the model's classes first.

        The labels of validation and test images are included, because the exported table of labels holds them too.
        """

        def names() -> list[str]:
            stored = self._gallery.stored(["label"])["label"].unique().to_pylist()
            labels = {*stored, *(case.label for case in iter_split_cases(self._run.split))}
            return [*self._model.classes, *sorted(self._kind.named(labels))]

        return self._memo.get("names", self._gallery.version, names)


def _of_each_label(labels: dict[str, str], count: int) -> list[str]:
    """Return the ids of up to `count` labelled cases, taking each label in turn so that rare labels are included."""
    seen, ranks = Counter[str](), {}
    for key, label in labels.items():
        if label:
            ranks[key], seen[label] = seen[label], seen[label] + 1
    return sorted(ranks, key=ranks.__getitem__)[:count]


def _accepted_label(
    text: str, kind: LabelKind, of_data: Sequence[str], in_use: Collection[str], earlier: Collection[str]
) -> str:
    """Check a typed label, and return it in the spelling that the run uses. An empty text gives an empty label.

    A label is accepted only if the table reader would read it back unchanged from an exported table of labels.

    Args:
        text: What the user typed.
        kind: The kind of the run's labels.
        of_data: The classes or findings that came from the run's data. The first spelling of each wins.
        in_use: The labels that cases have now.
        earlier: The labels of all edits, which an undo may bring back.
    """
    if not (text := " ".join(normalize("NFC", text).split())):
        return ""
    if max(map(len, text.split("|"))) > _LONGEST_NAME or any(category(character) in ("Cc", "Cs") for character in text):
        raise LookalikeError(Message(f"A label must be plain text of up to {_LONGEST_NAME} characters."))
    return kind.typed_label(text, _TableRules(of_data, [*of_data, *sorted(kind.named(in_use))], earlier))


class _TableRules:
    """Implements the `TableRules` protocol: checks that a typed name would survive being exported and read back.

    A name that came from the run's data needs no check, since the table reader produced it.
    """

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
                    f"If this class were added, {mixtures[0]!r} would be read from the exported table as several "
                    "findings, since its parts are classes too. Give the combination a single name, such as a_with_b."
                )
            )

    def check_findings(self, label: str, names: Iterable[str]) -> None:
        if new_names := sorted(set(names) - self._of_data):
            # The whole label is checked too, since two valid names such as "[a" and "b]" can look like a list together.
            for cell in (*new_names, label):
                _check_finding(cell)


def _check_name(name: str) -> None:
    if not spelling_key(name):
        raise LookalikeError(Message("That name has only invisible characters. Type it again."))
    if SPREADSHEET_ERROR.fullmatch(name):
        raise LookalikeError(
            Message(f"The label {name} is a spreadsheet's error code, and would be read as blank. Choose another name.")
        )
    if name == "set()" or (name[0] in "[({" and name[-1] in "])}"):
        raise LookalikeError(Message(f"In a table, {name} would be read as a list. Leave out the outer brackets."))


def _check_finding(cell: str) -> None:
    with suppress(LookalikeError):
        # The second cell stops the reader from mistaking findings called 0 and 1 for a column of label indicators.
        if listed_findings({cell, NO_FINDING}, DataSettings(source=".", label_separator="|"))[cell] == cell:
            return
    raise LookalikeError(
        Message(
            f"In an exported table, the finding {cell!r} would be read as a number, a list or an unknown value. "
            f"Choose another name. For a case without findings, enter {NO_FINDING}."
        )
    )


def most_useful(vectors: np.ndarray, classes: Sequence[Sequence[str]], count: int) -> list[int]:
    """Return the rows of the `count` unlabelled cases whose labels would teach the most.

    `vectors` is (N, D), and `classes` holds each case's classes, which are empty for an unlabelled case. The choice is
    greedy: each chosen case is the one that is close to the most cases that are not yet close to a labelled or chosen
    case.
    """
    points, is_labelled = _along_main_directions(vectors), np.array([bool(names) for names in classes])
    candidates = np.flatnonzero(~is_labelled)
    needs = _needs(points, classes, candidates)
    kernel = _kernel(points[candidates], points[candidates])
    covered = _kernel(points[candidates], points[is_labelled]).max(axis=1, initial=0)
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        # Coverage never decreases from one step to the next, so the kernel can be overwritten in place.
        gains = (np.maximum(kernel, covered, out=kernel) @ needs) - covered @ needs
        gains[chosen] = -np.inf
        chosen.append(best := int(gains.argmax()))
        covered = kernel[best].copy()
    return candidates[chosen].tolist()


def _along_main_directions(vectors: np.ndarray) -> np.ndarray:
    """Project the vectors onto their leading principal components, and scale the results to unit length."""
    centred = (vectors - vectors.mean(axis=0)).astype(np.float32)
    points = centred @ np.linalg.eigh(centred.T @ centred)[1][:, -_DIRECTIONS:]
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.exp((first @ second.T - 1) / _KERNEL_WIDTH)


def _needs(points: np.ndarray, classes: Sequence[Sequence[str]], candidates: np.ndarray) -> np.ndarray:
    """Return a weight for each candidate that says how much is gained by labelling a case near it.

    The weight is highest where a linear probe is unsure of the class, and where the likely classes have few labels.
    """
    from sklearn.linear_model import LogisticRegression

    rows = [row for row, case_classes in enumerate(classes) for _ in case_classes]
    names = [name for case_classes in classes for name in case_classes]
    _, numbers, counts = np.unique(names, return_inverse=True, return_counts=True)
    if len(counts) < 2 or not len(candidates):
        return np.ones(len(candidates), np.float32)
    # scikit-learn warns of slow convergence, and of many classes for few labels. Neither matters to a ranking.
    with warnings.catch_warnings(action="ignore"):
        probe = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced").fit(points[rows], numbers)
    probabilities = probe.predict_proba(points[candidates])
    second, first = np.sort(probabilities, axis=1)[:, -2:].T
    needs = (1 - (first - second)) * (probabilities @ (1 / counts)) ** _RARITY
    return (needs / needs.max(initial=1e-30)).astype(np.float32)
