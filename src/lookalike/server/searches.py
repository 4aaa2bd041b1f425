"""Searches and predictions, by an upload or by a case of the gallery."""

from dataclasses import replace
from pathlib import Path

from lookalike.data.images.pictures import Picture
from lookalike.gallery.answer import Answer, rows_of
from lookalike.gallery.case import Case
from lookalike.gallery.search import Result
from lookalike.inference.encoded import Encoded
from lookalike.server import schemas
from lookalike.server.case_files import CaseFiles
from lookalike.server.lookup import Lookup
from lookalike.server.uploads import encode_clip
from lookalike.storage.spreadsheet import csv_text

_STRANGER = "The image is not in the gallery, so no group is left out."
_FROM_PREVIEW = "The case's file is gone or changed, so its regions come from its preview."
_OF_THE_FILTERED = "The votes are those of a filtered or refined list, and say little about the query."


class Searches:
    def __init__(self, lookup: Lookup, files: CaseFiles) -> None:
        self._lookup, self._searcher, self._files = lookup, lookup.searcher, files

    def by_image(self, content: bytes, query: schemas.Search) -> schemas.Found:
        options, (picture, of_case) = self._lookup.options(query), self._upload(content)
        result = self._searcher.search(picture, options, self._without(query), of_case)
        return self._found(result, query, [_STRANGER] * (query.exclude_own_group and not result.is_in_gallery))

    def by_case(self, case_id: str, query: schemas.Search) -> schemas.Found:
        case, options, without = self._lookup.case(case_id), self._lookup.options(query), self._without(query)
        if case.images or not (query.box or query.finding):
            return self._found(self._searcher.search(case, options, without), query, [])
        source, from_preview = self._files.source(case)
        picture = replace(self._lookup.picture(source), digest=case.digest)
        result = self._searcher.search(picture, replace(options, exclude_own_group=True), [*without, case])
        return self._found(result, query, [_FROM_PREVIEW] * from_preview)

    def predict(self, content: bytes, level: float) -> schemas.Predicted:
        picture, of_case = self._upload(content)
        encoded = of_case or self._searcher.encoder.encode_images([picture.reduced])
        return _predicted(self._searcher.predictor.answer(encoded, level))

    def _upload(self, content: bytes) -> tuple[Picture, Encoded | None]:
        """The upload's picture. A file of many frames also comes encoded, with every one of them."""
        if not (case := encode_clip(self._searcher.encoder, content)):
            return self._lookup.picture(content), None
        return replace(case.picture, path=Path()), case.encoded

    def _without(self, query: schemas.Search) -> list[Case]:
        return [self._lookup.case(query.exclude_case)] if query.exclude_case else []

    def _found(self, result: Result, query: schemas.Search, notes: list[str]) -> schemas.Found:
        def described(found: list[tuple[Case, float]]) -> list[schemas.Neighbour]:
            return [
                schemas.Neighbour(
                    **vars(facts),
                    similarity=value,
                    best_image=next((one["number"] for one in result.best_images.get(case.id, ())), None),
                )
                for facts, (case, value) in zip(self._lookup.names.facts([one for one, _ in found]), found, strict=True)
            ]

        neighbours = described(result.neighbours)
        for place, neighbour in enumerate(neighbours):
            neighbour.probability = result.probability(place)
        by_label = any(self._searcher.filters.parsed(condition)[0] == "label" for condition in query.where)
        is_steered = bool(by_label or query.more_like or query.less_like or query.concept)
        return schemas.Found(
            neighbours=neighbours,
            votes=[schemas.Vote(label=label, share=share) for label, share in result.votes],
            unfamiliar=result.unfamiliar,
            unknown_group=bool(query.exclude_group and not self._searcher.groups_named(query.exclude_group)),
            notes=result.notes + notes + [_OF_THE_FILTERED] * (is_steered and not query.per_class),
            answer=_predicted(result.answer) if result.answer and query.per_class else None,
            by_class={name: described(own) for name, own in result.by_class.items()},
        )


def as_csv(found: schemas.Found) -> str:
    """A row for each neighbour. A kept column whose name is taken gets a prefix."""
    first = ["rank", "name", "label", "similarity", "group", "best_image", "id"]
    rows = [
        {"rank": rank}
        | one.model_dump(include=set(first))
        | {f"column {title}" if title in first else title: cell for title, cell in one.columns.items()}
        for rank, one in enumerate(found.neighbours, 1)
    ]
    used = [title for title in first if not rows or any(row[title] is not None for row in rows)]
    return csv_text([{title: cell for title, cell in row.items() if cell is not None} for row in rows], used)


def _predicted(answer: Answer) -> schemas.Predicted:
    return schemas.Predicted(
        predicted=answer.predicted[0],
        probabilities=dict(zip(answer.classes, answer.probabilities[0].tolist(), strict=True)),
        differential=answer.differential[0],
        unfamiliar=bool(answer.unfamiliar[0]),
        notes=answer.notes,
        grade=rows_of(answer)[0].get("grade"),
        frames=rows_of(answer)[0].get("frames"),
    )
