"""Labelling from the page. All of it is off without --edit."""

from fastapi import HTTPException

from lookalike.errors import LookalikeError, Message
from lookalike.gallery.labelling import Labelling
from lookalike.server import schemas
from lookalike.server.lookup import Lookup
from lookalike.storage.label_log import Edit


class Labels:
    def __init__(self, lookup: Lookup, can_edit: bool) -> None:
        self._lookup, searcher = lookup, lookup.searcher
        model = searcher.encoder.network.description
        self._if_allowed = Labelling(searcher.run, searcher.gallery, model) if can_edit else None

    def summary(self) -> schemas.Labels:
        return schemas.Labels(
            choices=self._labelling.choices(),
            unlabelled=self._labelling.counts().get("", 0),
            edited=len(self._labelling.edited()),
            history=list(map(_described, self._labelling.history())),
        )

    def give(self, new: schemas.NewLabel) -> schemas.Edit:
        labelling, ids = self._labelling, self._lookup.stored_ids(new.ids)
        if new.present is None:
            return _described(labelling.label(ids, new.label))
        return _described(labelling.mark(ids, new.label, new.present))

    def undo(self, number: int) -> schemas.Edit:
        return _described(self._labelling.undo(number))

    def doubts(self, count: int) -> list[schemas.Doubt] | None:
        if (doubts := self._labelling.doubts(count)) is None:
            return None
        return [
            schemas.Doubt(**vars(facts), suggested=doubt.suggested, score=doubt.score)
            for facts, doubt in zip(self._lookup.names.facts([one.case for one in doubts]), doubts, strict=True)
        ]

    def suggestions(self, count: int, skip: list[str]) -> list[schemas.CaseFacts]:
        return self._lookup.names.facts(self._labelling.suggestions(count, self._lookup.stored_ids(skip)))

    def table(self) -> tuple[bytes, list[str]]:
        """With the flags that `run` needs for it."""
        labelling = self._labelling
        if self._lookup.names.are_hidden:
            raise LookalikeError(
                Message("Names are hidden, and the table holds paths. Use `lookalike labels RUN -o labels.csv`.")
            )
        table = labelling.table()
        return table.text.encode("utf-8", "surrogateescape"), table.flags

    @property
    def _labelling(self) -> Labelling:
        if self._if_allowed is None:
            raise HTTPException(403, "Labelling is off. Start the server with --edit.")
        return self._if_allowed


def _described(edit: Edit) -> schemas.Edit:
    return schemas.Edit(number=edit.number, count=edit.count, labels=edit.labels, time=edit.time)
