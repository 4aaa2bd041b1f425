"""Answers the requests that list or map the gallery's cases, with filters applied.

A facet is the set of cases that share a column's value or a cluster. The HTTP API calls a facet a shelf.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lookalike.errors import LookalikeError, Message, some_of
from lookalike.gallery.overview import Overview
from lookalike.server import schemas
from lookalike.server.lookup import Lookup

_MOST_FACETS, _MOST_CASES_AT_ONCE = 60, 2000


class Browsing:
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
