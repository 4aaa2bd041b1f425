"""Routes that search, predict and explain."""

from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request

from lookalike.server import schemas
from lookalike.server.routes.media import TAKES_AN_IMAGE, Csv
from lookalike.server.searches import as_csv
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Workers


def add_routes(app: FastAPI, on: Workers, uploads: Uploads) -> None:
    body = Depends(uploads.body)

    @app.post("/api/search", response_model=schemas.Found, **TAKES_AN_IMAGE)
    async def search(request: Request, image: Annotated[bytes, body], query: Annotated[schemas.Search, Query()]) -> Any:
        """The nearest cases to the image in the body, their vote, and whether it is unlike the gallery.

        With the header `Accept: text/csv`, the cases as a table.
        """
        return _as_asked(await on.model(lambda service: service.searches.by_image(image, query)), request)

    @app.get("/api/cases/{case_id}/search", response_model=schemas.Found)
    async def search_by_case(request: Request, case_id: str, query: Annotated[schemas.Search, Query()]) -> Any:
        """The same for a case of the gallery, by its stored vector. It is left out, with its group."""
        worker = on.model if query.box or query.finding else on.gallery
        return _as_asked(await worker(lambda service: service.searches.by_case(case_id, query)), request)

    @app.post("/api/predict", **TAKES_AN_IMAGE)
    async def predict(image: Annotated[bytes, body], query: Annotated[schemas.Level, Query()]) -> schemas.Predicted:
        """A calibrated probability for each class, and the classes that cannot be ruled out."""
        return await on.model(lambda service: service.searches.predict(image, query.level))

    @app.post("/api/explain/{case_id}", **TAKES_AN_IMAGE)
    async def explain(
        image: Annotated[bytes, body], case_id: str, asked: Annotated[schemas.Why, Query()]
    ) -> schemas.Explained:
        """Why the image in the body, a, is like the case, b."""
        return await on.model(lambda service: service.explanations.of_image(image, case_id, asked))

    @app.get("/api/cases/{query_id}/explain/{case_id}")
    async def explain_cases(query_id: str, case_id: str, asked: Annotated[schemas.Why, Query()]) -> schemas.Explained:
        """Why one case of the gallery, a, is like another, b."""
        return await on.model(lambda service: service.explanations.of_case(query_id, case_id, asked))


def _as_asked(found: schemas.Found, request: Request) -> schemas.Found | Csv:
    # Without the mark, Excel reads the file in the system's own encoding.
    return Csv(as_csv(found).encode("utf-8-sig")) if request.headers.get("accept") == "text/csv" else found
