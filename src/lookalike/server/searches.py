"""Turns requests to search, predict and explain into queries, and their results into responses."""

from dataclasses import replace

from lookalike.api.queries import Queries
from lookalike.api.search_masks import MaskedGallery, masks_of_run
from lookalike.gallery.maintenance import Memo
from lookalike.gallery.search import Result, SearchOptions
from lookalike.gallery.store import GalleryCase
from lookalike.io.video import seconds_of
from lookalike.prediction.answer import Answer, rows_of
from lookalike.segment.accepted import RunMasks
from lookalike.server import schemas
from lookalike.server.lookup import Lookup
from lookalike.storage.spreadsheet import csv_text

_FILTERED_VOTES_NOTE = (
    "These results were filtered or refined, so the count of their labels says little about the query's class."
)


class Searches:
    def __init__(self, lookup: Lookup, queries: Queries, masks: RunMasks) -> None:
        self._lookup, self._searcher, self._queries = lookup, lookup.searcher, queries
        self._masks, self._memo = masks, Memo()

    def search(self, query: bytes | str, asked: schemas.Search) -> schemas.Found:
        """Search the gallery with an uploaded image (bytes) or with the id of a gallery case (str)."""
        without = [self._lookup.case(asked.exclude_case)] if asked.exclude_case else []
        return self._search_response(self._queries.search(self._resolved(query), self._options(asked), without), asked)

    def predict(self, content: bytes, level: float) -> schemas.Predicted:
        return _prediction_response(self._queries.predict(content, level))

    def explain(self, query: bytes | str, case_id: str, asked: schemas.Why) -> schemas.Explained:
        options = self._options(asked)
        pair = self._resolved(query), self._lookup.case(case_id)
        return schemas.Explained(**self._queries.explain(*pair, options, asked.number, asked.query_number))

    def evidence(self, query: bytes | str, asked: schemas.WhyPredicted) -> schemas.PredictionMap:
        return schemas.PredictionMap(**self._queries.evidence(self._resolved(query), asked.name, asked.number))

    def _options(self, asked: schemas.Focus) -> SearchOptions:
        options = self._lookup.options(asked)
        if asked.gallery_masks:
            state = self._masks.state(), self._searcher.gallery.version
            masked = self._memo.get("masks", state, lambda: MaskedGallery(self._searcher, masks_of_run(self._masks)))
            options = replace(options, gallery_masks=masked)
        return replace(options, mask=masks_of_run(self._masks)) if asked.mask else options

    def _resolved(self, query: bytes | str) -> bytes | GalleryCase:
        return self._lookup.case(query) if isinstance(query, str) else query

    def _search_response(self, result: Result, query: schemas.Search) -> schemas.Found:
        def described(matches: list[tuple[GalleryCase, float]]) -> list[schemas.Neighbour]:
            return [
                schemas.Neighbour(
                    **vars(details),
                    similarity=value,
                    seconds=seconds_of(result.matching_image(case)),
                    best_image=next((image["number"] for image in result.best_images.get(case.id, ())), None),
                    best_image_title=next((image["title"] for image in result.best_images.get(case.id, ())), None),
                )
                for details, (case, value) in zip(
                    self._lookup.names.facts([case for case, _ in matches]), matches, strict=True
                )
            ]

        neighbours = described(result.neighbours)
        for place, neighbour in enumerate(neighbours):
            neighbour.probability = result.probability(place)
        by_label = any(self._searcher.filters.parsed(condition)[0] == "label" for condition in query.where)
        is_steered = bool(by_label or query.more_like or query.less_like or query.concept)
        caveats = [result.caveat] if result.caveat else []
        return schemas.Found(
            neighbours=neighbours,
            votes=[schemas.Vote(label=label, share=share) for label, share in result.votes],
            unfamiliar=result.unfamiliar,
            has_own_group=result.has_own_group,
            unknown_group=bool(query.exclude_group and not self._searcher.groups_named(query.exclude_group)),
            notes=result.notes + caveats + [_FILTERED_VOTES_NOTE] * (is_steered and not query.per_class),
            answer=_prediction_response(result.answer) if result.answer and query.per_class else None,
            by_class={name: described(matches) for name, matches in result.by_class.items()},
        )


def as_csv(results: schemas.Found) -> str:
    """Return the neighbours as CSV, one to a row.

    A data column whose name is already in use gets the prefix "column".
    """
    standard_columns = ["rank", "name", "label", "similarity", "group", "best_image", "seconds", "id"]
    rows = [
        {"rank": rank}
        | neighbour.model_dump(include=set(standard_columns))
        | {f"column {title}" if title in standard_columns else title: cell for title, cell in neighbour.columns.items()}
        for rank, neighbour in enumerate(results.neighbours, 1)
    ]
    used = [title for title in standard_columns if not rows or any(row[title] is not None for row in rows)]
    return csv_text([{title: cell for title, cell in row.items() if cell is not None} for row in rows], used)


def _prediction_response(answer: Answer) -> schemas.Predicted:
    return schemas.Predicted(
        predicted=answer.predicted[0],
        probabilities=dict(zip(answer.classes, answer.probabilities[0].tolist(), strict=True)),
        differential=answer.differential[0],
        unfamiliar=bool(answer.unfamiliar[0]),
        notes=answer.notes,
        **{name: rows_of(answer)[0].get(name) for name in ("value", "low", "high", "grade", "frames")},
        operating_point=_decision(answer),
    )


def _decision(answer: Answer) -> schemas.Decision | None:
    if answer.decisions is None:
        return None
    row, point = rows_of(answer)[0], answer.decisions.point
    return schemas.Decision(
        positive=row["positive"],
        score=row["positive_score"],
        threshold=point.thresholds[0].value,
        classes=[answer.classes[number] for number in point.positive],
        chosen_for={point.rate: point.level},
        findings=row.get("positive_findings"),
    )
