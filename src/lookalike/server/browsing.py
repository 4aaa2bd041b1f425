"""The gallery itself: its shelves, its map, and the filters on them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lookalike.data.labels.text import folded
from lookalike.errors import LookalikeError, Message, some_of
from lookalike.gallery.overview import Overview
from lookalike.server import schemas
from lookalike.server.lookup import Lookup

_MOST_SHELVES, _MOST_CASES_AT_ONCE = 60, 2000


class Browsing:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup, self._names, searcher = lookup, lookup.names, lookup.searcher
        self._gallery, self._filters = searcher.gallery, searcher.filters
        self.overview = Overview(self._gallery, self._filters, searcher.kind, self._names.public_id)

    def shelves(self, asked: schemas.Listing) -> schemas.Shelves:
        ids, all_shelves = self._sorted(asked, self._lookup.stored_ids(asked.ids))
        if asked.shelf is not None:
            all_shelves = {key: own for key, own in all_shelves.items() if key == asked.shelf}
        shelves = _largest(all_shelves)
        end = asked.offset + min(asked.limit, _MOST_CASES_AT_ONCE // max(1, len(shelves)))
        shown = {key: ids.take(own[asked.offset : end]).to_pylist() for key, own in shelves.items()}
        cases = self._gallery.cases(sorted(set().union(*shown.values())))
        facts = dict(zip((case.id for case in cases), self._names.facts(cases), strict=True))
        return schemas.Shelves(
            total=len(ids),
            shelves=[
                schemas.Shelf(key=key, total=len(shelves[key]), cases=[facts[one] for one in own if one in facts])
                for key, own in shown.items()
            ],
            left_out=len(all_shelves) - len(shelves),
        )

    def layout(self, asked: schemas.Sorting) -> schemas.Layout:
        (ids, all_shelves), (placed, places) = self._sorted(asked, []), self.overview.plane()
        shelves, shelf = _largest(all_shelves), np.full(len(ids), -1)
        for number, own in sorted(enumerate(shelves.values()), key=lambda pair: -len(pair[1])):
            shelf[own] = number
        rows = pc.index_in(ids, placed).fill_null(-1).to_numpy()
        x, y = places[rows[rows >= 0]].astype(float).round(5).T.tolist()
        return schemas.Layout(
            total=len(ids),
            shelves=[schemas.Shelf(key=key, total=int((shelf == number).sum())) for number, key in enumerate(shelves)],
            left_out=len(all_shelves) - len(shelves),
            ids=list(map(self._names.public_id, ids.filter(pa.array(rows >= 0)).to_pylist())),
            x=x,
            y=y,
            shelf=shelf[rows >= 0].tolist(),
        )

    def scale(self) -> schemas.Scale:
        random, nearest = self.overview.scale() or (None, None)
        return schemas.Scale(random=random, nearest=nearest)

    def condition(self, text: str) -> schemas.Condition:
        """A value that no case has is refused here, since one who types it has most likely slipped."""
        self._lookup.check_filters([text])
        column, sign, value = self._filters.parsed(text)
        self._filters.matching(column, sign, value)
        if sign not in ("=", "!="):
            return schemas.Condition(column=column, sign=sign, value=value, matching=[])
        named, choices = set(self._filters.matching(column, "=", value)), self._filters.choices(column)
        if not named:
            example = f"{column}{sign}{next(filter(None, choices), '')}"
            raise LookalikeError(Message(f"No case has that {column}. Give one value, as in {example}."))
        if column == "label" and self._lookup.searcher.kind.findings:
            named = {one for one in choices if folded(one) == folded(value)}
        matching = [one for one in choices if one in named] if sign == "=" else []
        return schemas.Condition(column=column, sign=sign, value=value, matching=matching)

    def _sorted(self, asked: schemas.Sorting, ids: list[str]) -> tuple[pa.ChunkedArray, dict[str, np.ndarray]]:
        self._lookup.check_filters(asked.where, asked.by)
        if asked.by is not None and asked.by not in (columns := self._filters.columns()):
            raise LookalikeError(Message(f"Sort the cases by one of the columns {some_of(columns, 20)}."))
        if asked.name and self._names.are_hidden:
            raise LookalikeError(Message("Names are hidden, so they cannot be searched."))
        return self.overview.shelves(asked.where, asked.name, asked.by, asked.clusters, ids)


def _largest(shelves: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """In the order that they had."""
    kept = set(sorted(shelves, key=lambda key: -len(shelves[key]))[:_MOST_SHELVES])
    return {key: own for key, own in shelves.items() if key in kept}
