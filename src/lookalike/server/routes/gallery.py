"""Routes that describe and list the gallery."""

from typing import Annotated

from fastapi import FastAPI, Query

from lookalike.server import schemas
from lookalike.server.filling import Filling
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Workers


def add_routes(app: FastAPI, on: Workers, uploads: Uploads, filling: Filling | None) -> None:
    @app.get("/api/progress")
    async def progress() -> schemas.Progress:
        """How far the gallery of a folder or table has filled."""
        if filling:
            return filling.progress
        cases = await on.gallery(lambda service: service.count())
        return schemas.Progress(indexed=cases, total=cases, is_filling=False, has_failed=False)

    @app.get("/api/info")
    async def info() -> schemas.Info:
        """The size of the gallery, the subspaces, and what can be filtered."""
        return await on.gallery(lambda service: service.info(uploads.most_bytes))

    @app.get("/api/condition")
    async def condition(text: Annotated[str, Query(max_length=1000)]) -> schemas.Condition:
        """How a filter is read. One that names a value which no case has is refused."""
        return await on.gallery(lambda service: service.browsing.condition(text))

    @app.get("/api/cases")
    async def cases(asked: Annotated[schemas.Listing, Query()]) -> schemas.Shelves:
        """The cases that pass the filters, on shelves by a column or by cluster."""
        return await (on.survey if asked.clusters else on.gallery)(lambda service: service.browsing.shelves(asked))

    @app.get("/api/cases/{case_id}")
    async def case(case_id: str) -> schemas.CaseFacts:
        """A case's label, group and kept columns."""
        return await on.gallery(lambda service: service.lookup.facts(case_id))

    @app.get("/api/layout")
    async def layout(asked: Annotated[schemas.Sorting, Query()]) -> schemas.Layout:
        """All cases that pass the filters on a plane from 0 to 1, with similar cases close together."""
        return await on.map(lambda service: service.browsing.layout(asked))

    @app.get("/api/scale")
    async def scale() -> schemas.Scale:
        """Which similarities are usual in this gallery, at the model's own weights."""
        return await on.survey(lambda service: service.browsing.scale())
