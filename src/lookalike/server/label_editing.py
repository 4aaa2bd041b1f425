"""Answers the requests that read and edit labels."""

from lookalike.errors import LookalikeError, Message
from lookalike.gallery.labelling import Labelling
from lookalike.server import schemas
from lookalike.server.lookup import Lookup
from lookalike.storage.label_log import Edit

_FIRST_CHANGES, _MOST_UNDONE = schemas.Page(limit=3), 1000


class Undone(dict[int, Edit]):
    """The edits that were undone most recently, by their numbers. They can be redone.

    Many are kept, since one click undoes the masks of all slices that an object was carried through.
    """

    def keep(self, edit: Edit) -> Edit:
        self[edit.number] = edit
        if len(self) > _MOST_UNDONE:
            del self[next(iter(self))]
        return edit


class LabelEditing:
    """The labelling's side of the server. It exists only if the server was started with --edit."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup, searcher = lookup, lookup.searcher
        self._labelling = Labelling(searcher.run, searcher.gallery, searcher.encoder.description)
        self._undone = Undone()

    def summary(self) -> schemas.Labels:
        return schemas.Labels(
            choices=self._labelling.choices(),
            unlabelled=self._labelling.counts().get("", 0),
            edited=len(self._labelling.edited()),
            edits=len(self._labelling.history(None)),
            history=list(map(_edit_response, self._labelling.history())),
        )

    def give(self, new: schemas.NewLabel) -> schemas.Edit:
        labelling, ids = self._labelling, self._lookup.stored_ids(new.ids)
        if new.present is None:
            return _edit_response(labelling.label(ids, new.label, new.if_labelled))
        return _edit_response(labelling.mark(ids, new.label, new.present))

    def undo(self, number: int) -> schemas.Edit:
        return _edit_response(self._undone.keep(self._labelling.undo(number)))

    def redo(self, number: int) -> schemas.Edit:
        if number not in self._undone:
            raise LookalikeError(Message("There is no such edit to redo. Give the label again."))
        return _edit_response(self._labelling.redo(self._undone[number]))

    def edits(self, page: schemas.Page) -> schemas.Edits:
        history, changes = self._labelling.history(None), self._labelling.changes()
        edits = [
            schemas.EditInFull(
                **vars(_edit_response(edit)),
                cases=len(changes.get(edit.number, ())),
                changes=self.changes(edit.number, _FIRST_CHANGES),
            )
            for edit in history[page.offset : page.offset + page.limit]
        ]
        return schemas.Edits(total=len(history), edits=edits)

    def changes(self, number: int, page: schemas.Page) -> list[schemas.Change]:
        listed = self._labelling.changes().get(number, [])[page.offset : page.offset + page.limit]
        by_id = {change.case_id: change for change in listed}
        cases = self._lookup.searcher.gallery.cases(list(by_id))
        return [
            schemas.Change(case=details, old=by_id[case.id].old, new=by_id[case.id].new)
            for case, details in zip(cases, self._lookup.names.facts(cases), strict=True)
        ]

    def doubts(self, count: int) -> list[schemas.Doubt] | None:
        if (doubts := self._labelling.doubts(count)) is None:
            return None
        return [
            schemas.Doubt(**vars(details), suggested=doubt.suggested, score=doubt.score)
            for details, doubt in zip(self._lookup.names.facts([doubt.case for doubt in doubts]), doubts, strict=True)
        ]

    def suggestions(self, count: int, skip: list[str]) -> list[schemas.CaseFacts]:
        return self._lookup.names.facts(self._labelling.suggestions(count, self._lookup.stored_ids(skip)))

    def table(self) -> tuple[bytes, list[str]]:
        """Return all cases and their labels as CSV, and the flags that `lookalike run` needs to read that table."""
        if self._lookup.names.are_hidden:
            raise LookalikeError(
                Message(
                    "Names are hidden on this server, so the label table, which holds file paths, cannot be "
                    "downloaded. Write it with `lookalike labels RUN -o labels.csv`."
                )
            )
        table = self._labelling.table()
        return table.text.encode("utf-8", "surrogateescape"), table.flags


def _edit_response(edit: Edit) -> schemas.Edit:
    return schemas.Edit(number=edit.number, count=edit.count, labels=edit.labels, time=edit.time)
