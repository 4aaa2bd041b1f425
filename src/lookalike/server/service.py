"""The state of a served run, and the code that lists, maps and labels the cases of its gallery.

A facet is the set of cases that share a column's value or a cluster. The HTTP API calls a facet a shelf.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fastapi import HTTPException

from lookalike.api.queries import Queries
from lookalike.data.class_names import ClassNames
from lookalike.data.nouns import group_noun
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.gallery.labelling import Labelling
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.overview import Overview
from lookalike.gallery.search import Searcher
from lookalike.segment.accepted import RunMasks
from lookalike.server import schemas
from lookalike.server.lookup import HiddenNames, Lookup, ShownNames
from lookalike.server.mask_editing import MaskEditing
from lookalike.server.pictures import Pictures
from lookalike.server.searches import Searches
from lookalike.storage.label_log import Edit

_MOST_FACETS, _MOST_CASES_AT_ONCE = 60, 2000
_MOST_LISTED_VALUES = 300
_FIRST_CHANGES, _MOST_UNDONE = schemas.Page(limit=3), 20


class Service:
    """Everything that the routes need to answer requests about one run."""

    def __init__(self, searcher: Searcher, masks: RunMasks, hide_names: bool, edit: bool = False) -> None:
        self._searcher, self._masks, self._can_edit = searcher, masks, edit
        self.names = HiddenNames(searcher.gallery) if hide_names else ShownNames()
        self.lookup, queries = Lookup(searcher, self.names), Queries(searcher)
        self.searches = Searches(self.lookup, queries, masks)
        self.pictures, self.browsing = Pictures(self.lookup, queries.files, masks), Browsing(self.lookup)
        self.labels = Labels(self.lookup, edit)
        self._mask_editing = MaskEditing(self.lookup, queries.files, masks) if edit else None
        self._memo, self._grouped_by = Memo(), searcher.run.read_manifest().grouped_by

    @property
    def mask_editing(self) -> MaskEditing:
        if self._mask_editing is None:
            raise HTTPException(403, "Editing masks is off. Start the server with --edit.")
        return self._mask_editing

    def count(self) -> int:
        return len(self._searcher.gallery)

    def info(self, most_upload_bytes: int) -> schemas.Info:
        encoder, filters = self._searcher.encoder, self._searcher.filters
        subspaces, classes = encoder.subspaces, encoder.description.classes
        controls = {name: self._filter_control(name) for name in filters.columns() if any(filters.values(name))}
        hidden = self.names.hidden_columns()
        controls = {name: control for name, control in controls.items() if name not in hidden}
        return schemas.Info(
            cases=self.count(),
            subspaces=[
                schemas.Subspace(name=name, size=size, weight=weight)
                for name, size, weight in zip(subspaces.names, subspaces.sizes, subspaces.weights, strict=True)
            ],
            filters={name: choices for name, (choices, _) in controls.items()},
            ranges={name: span for name, (_, span) in controls.items() if span},
            class_names=ClassNames.read(self._searcher.run.model).of([*filters.choices("label"), *classes]),
            label_kind=self._searcher.kind.name,
            classes=classes,
            group_noun=_word_for_groups(self._grouped_by),
            most_upload_bytes=most_upload_bytes,
            has_masks=self._masks.has_any,
            hides_names=self.names.are_hidden,
            can_edit=self._can_edit,
        )

    def _filter_control(self, column: str) -> tuple[list[str] | None, tuple[float, float] | None]:
        """Return the values that a column's filter offers (None if there are too many), and the column's numeric range.

        The result is cached, since reading a column of many numbers takes a second.
        """
        filters = self._searcher.filters

        def control() -> tuple[list[str] | None, tuple[float, float] | None]:
            choices = filters.choices(column)
            return choices if len(choices) <= _MOST_LISTED_VALUES else None, filters.range(column)

        return self._memo.get(column, filters.state_of(column), control)


def _word_for_groups(grouped_by: str) -> str:
    """Return what the groups are, such as "patient", or "patient or study" if their ids have several sources."""
    nouns = dict.fromkeys(map(group_noun, grouped_by.split(", then ")))
    return "group" if "group" in nouns else " or ".join(nouns)


class Browsing:
    """Answers requests that list or map the gallery's cases, with filters applied."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup, self._names, searcher = lookup, lookup.names, lookup.searcher
        self._gallery, self._filters = searcher.gallery, searcher.filters
        self.overview = Overview(self._gallery, self._filters, searcher.kind, self._names.public_id)

    def shelves(self, asked: schemas.Listing) -> schemas.Shelves:
        """Return one page of cases from each of the largest facets."""
        ids, all_facets = self._facets(asked, self._lookup.stored_ids(asked.ids))
        if asked.shelf is not None:
            all_facets = {key: members for key, members in all_facets.items() if key == asked.shelf}
        facets = _largest_facets(all_facets)
        end = asked.offset + min(asked.limit, _MOST_CASES_AT_ONCE // max(1, len(facets)))
        shown = {key: ids.take(members[asked.offset : end]).to_pylist() for key, members in facets.items()}
        cases = self._gallery.cases(sorted(set().union(*shown.values())))
        details = dict(zip((case.id for case in cases), self._names.facts(cases), strict=True))
        return schemas.Shelves(
            total=len(ids),
            shelves=[
                schemas.Shelf(
                    key=key,
                    total=len(facets[key]),
                    cases=[details[case_id] for case_id in members if case_id in details],
                )
                for key, members in shown.items()
            ],
            left_out=len(all_facets) - len(facets),
        )

    def layout(self, asked: schemas.Sorting) -> schemas.Layout:
        """Return the position on the map, and the facet, of each case that passes the filters."""
        (ids, all_facets), (placed, places) = self._facets(asked, []), self.overview.plane()
        facets, facet_of_case = _largest_facets(all_facets), np.full(len(ids), -1)
        for number, members in sorted(enumerate(facets.values()), key=lambda pair: -len(pair[1])):
            facet_of_case[members] = number
        rows = pc.index_in(ids, placed).fill_null(-1).to_numpy()
        x, y = places[rows[rows >= 0]].astype(float).round(5).T.tolist()
        return schemas.Layout(
            total=len(ids),
            shelves=[
                schemas.Shelf(key=key, total=int((facet_of_case == number).sum())) for number, key in enumerate(facets)
            ],
            left_out=len(all_facets) - len(facets),
            ids=list(map(self._names.public_id, ids.filter(pa.array(rows >= 0)).to_pylist())),
            x=x,
            y=y,
            shelf=facet_of_case[rows >= 0].tolist(),
        )

    def scale(self) -> schemas.Scale:
        random, nearest = self.overview.scale() or (None, None)
        return schemas.Scale(random=random, nearest=nearest)

    def condition(self, text: str) -> schemas.Condition:
        """Parse a filter that the user typed.

        A value that no case has is refused, since it is most likely a typing error.
        """
        self._lookup.check_filters([text])
        column, sign, value = self._filters.parsed(text)
        if absence := self._filters.absence(text):
            raise LookalikeError(absence)
        matching = self._filters.choices_meant(column, value) if sign == "=" else []
        return schemas.Condition(column=column, sign=sign, value=value, matching=matching)

    def _facets(self, asked: schemas.Sorting, ids: list[str]) -> tuple[pa.ChunkedArray, dict[str, np.ndarray]]:
        self._lookup.check_filters(asked.where, asked.by)
        if asked.by is not None and asked.by not in (columns := self._filters.columns()):
            raise LookalikeError(Message(f"Sort the cases by one of the columns {some_of(columns, 20)}."))
        if asked.name and self._names.are_hidden:
            raise LookalikeError(Message("Names are hidden on this server, so cases cannot be searched by file name."))
        if asked.edited:
            edited = self._gallery.edited()
            # An empty list would stand for all cases, so an id that no case has takes its place.
            ids = [case_id for case_id in ids or edited if case_id in edited] or [""]
        return self.overview.shelves(asked.where, asked.name, asked.by, asked.clusters, ids)


def _largest_facets(facets: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the largest facets, up to the limit, in their original order."""
    kept = set(sorted(facets, key=lambda key: -len(facets[key]))[:_MOST_FACETS])
    return {key: members for key, members in facets.items() if key in kept}


class Labels:
    """Answers requests to read and edit labels. Every request is refused unless the server was started with --edit."""

    def __init__(self, lookup: Lookup, can_edit: bool) -> None:
        self._lookup, searcher = lookup, lookup.searcher
        model = searcher.encoder.description
        self._labelling_if_allowed = Labelling(searcher.run, searcher.gallery, model) if can_edit else None
        self._undone: dict[int, Edit] = {}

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
        edit = self._labelling.undo(number)
        self._undone = dict([*self._undone.items(), (number, edit)][-_MOST_UNDONE:])
        return _edit_response(edit)

    def redo(self, number: int) -> schemas.Edit:
        labelling = self._labelling
        if number not in self._undone:
            raise LookalikeError(Message("There is no such edit to redo. Give the label again."))
        return _edit_response(labelling.redo(self._undone[number]))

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
        labelling = self._labelling
        if self._lookup.names.are_hidden:
            raise LookalikeError(
                Message(
                    "Names are hidden on this server, so the label table, which holds file paths, cannot be "
                    "downloaded. Write it with `lookalike labels RUN -o labels.csv`."
                )
            )
        table = labelling.table()
        return table.text.encode("utf-8", "surrogateescape"), table.flags

    @property
    def _labelling(self) -> Labelling:
        if self._labelling_if_allowed is None:
            raise HTTPException(403, "Labelling is off. Start the server with --edit.")
        return self._labelling_if_allowed


def _edit_response(edit: Edit) -> schemas.Edit:
    return schemas.Edit(number=edit.number, count=edit.count, labels=edit.labels, time=edit.time)
