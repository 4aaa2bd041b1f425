"""Labelling a gallery's cases: edits and their undoing, doubts to review, and what to label next."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from lancedb.expr import col

from lookalike.data.split_file import split_samples
from lookalike.errors import LookalikeError, Message
from lookalike.gallery.case import GalleryCase, NoSuchCase, case_id
from lookalike.gallery.edited import EditedGallery
from lookalike.gallery.label_rules import accepted_label
from lookalike.gallery.label_table import LabelTable, label_table
from lookalike.gallery.memo import Memo
from lookalike.gallery.store import matrix
from lookalike.gallery.suggestions import most_useful
from lookalike.inference.description import Description
from lookalike.storage.label_log import Edit
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import read_csv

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
