"""The HTTP routes. Each hands its request to a part of the service, on one of the worker threads."""

import shlex
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from lookalike.server import schemas
from lookalike.server.searches import as_csv
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Filling, Workers

Count = Annotated[int, Query(ge=1, le=100)]
_NEW_LABEL = {"required": True, "content": {"application/json": {"schema": schemas.NewLabel.model_json_schema()}}}
_FILE = {"schema": {"type": "string", "format": "binary"}}
TAKES_AN_IMAGE: dict[str, Any] = {"openapi_extra": {"requestBody": {"required": True, "content": {"image/*": _FILE}}}}


class Jpeg(Response):
    media_type = "image/jpeg"


class Png(Response):
    media_type = "image/png"


class Csv(Response):
    media_type = "text/csv"


def add_gallery_routes(app: FastAPI, on: Workers, uploads: Uploads, filling: Filling | None) -> None:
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


def add_search_routes(app: FastAPI, on: Workers, uploads: Uploads) -> None:
    body = Depends(uploads.body)

    @app.post("/api/search", response_model=schemas.Found, **TAKES_AN_IMAGE)
    async def search(request: Request, image: Annotated[bytes, body], query: Annotated[schemas.Search, Query()]) -> Any:
        """The nearest cases to the image in the body, their vote, and whether it is unlike the gallery.

        With the header `Accept: text/csv`, the cases as a table.
        """
        return _as_asked(await on.model(lambda service: service.searches.search(image, query)), request)

    @app.get("/api/cases/{case_id}/search", response_model=schemas.Found)
    async def search_by_case(request: Request, case_id: str, query: Annotated[schemas.Search, Query()]) -> Any:
        """The same for a case of the gallery, by its stored vector. It is left out, with its group."""
        worker = on.model if query.box or query.finding else on.gallery
        return _as_asked(await worker(lambda service: service.searches.search(case_id, query)), request)

    @app.post("/api/predict", **TAKES_AN_IMAGE)
    async def predict(image: Annotated[bytes, body], query: Annotated[schemas.Level, Query()]) -> schemas.Predicted:
        """A calibrated probability for each class, and the classes that cannot be ruled out."""
        return await on.model(lambda service: service.searches.predict(image, query.level))

    @app.post("/api/explain/{case_id}", **TAKES_AN_IMAGE)
    async def explain(
        image: Annotated[bytes, body], case_id: str, asked: Annotated[schemas.Why, Query()]
    ) -> schemas.Explained:
        """Why the image in the body, a, is like the case, b."""
        return await on.model(lambda service: service.searches.explain(image, case_id, asked))

    @app.get("/api/cases/{query_id}/explain/{case_id}")
    async def explain_cases(query_id: str, case_id: str, asked: Annotated[schemas.Why, Query()]) -> schemas.Explained:
        """Why one case of the gallery, a, is like another, b."""
        return await on.model(lambda service: service.searches.explain(query_id, case_id, asked))


def _as_asked(found: schemas.Found, request: Request) -> schemas.Found | Csv:
    # Without the mark, Excel reads the file in the system's own encoding.
    return Csv(as_csv(found).encode("utf-8-sig")) if request.headers.get("accept") == "text/csv" else found


def add_picture_routes(app: FastAPI, on: Workers, uploads: Uploads) -> None:
    body = Depends(uploads.body)

    @app.post("/api/view", response_class=Jpeg, **TAKES_AN_IMAGE)
    async def view(image: Annotated[bytes, body], shown: Annotated[schemas.ShownCase, Query()]) -> Response:
        """The image in the body as lookalike reads it, since a browser cannot show every format."""
        return Jpeg(await on.model(lambda service: service.pictures.upload(image, shown)))

    @app.post("/api/display", **TAKES_AN_IMAGE)
    async def display(image: Annotated[bytes, body]) -> schemas.Display:
        """How many frames the image in the body has, whether it takes a window, and which it has."""
        return await on.model(lambda service: service.pictures.display_of_image(image))

    @app.post("/api/mask", response_class=Png, **TAKES_AN_IMAGE)
    async def mask(image: Annotated[bytes, body]) -> Response:
        """The predicted mask of the image in the body, at its own size, as 0 and 255."""
        return Png(await on.model(lambda service: service.pictures.mask(image)))

    @app.get("/api/cases/{case_id}/preview", response_class=Jpeg)
    async def preview(case_id: str) -> Response:
        """The small picture that the gallery keeps."""
        return Jpeg(await on.previews(lambda service: service.pictures.preview(case_id)))

    @app.get("/api/cases/{case_id}/image", response_class=Jpeg)
    async def image(case_id: str, shown: Annotated[schemas.ShownCase, Query()]) -> Response:
        """A larger picture, if the case's file is still there."""
        return Jpeg(
            await (on.model if shown.mask else on.files)(lambda service: service.pictures.image(case_id, shown))
        )

    @app.get("/api/cases/{case_id}/display")
    async def display_of_case(case_id: str, number: Annotated[int, Query(ge=0)] = 0) -> schemas.Display:
        """How many images a case has, their window, and the slide of the one with this number."""
        return await on.files(lambda service: service.pictures.display_of_case(case_id, number))

    @app.get("/api/cases/{case_id}/slide", response_class=Jpeg)
    async def slide(case_id: str, asked: Annotated[schemas.Region, Query()]) -> Response:
        """A part of the slide that the case is, or is a tile of."""
        return Jpeg(await on.files(lambda service: service.pictures.region(case_id, asked)))


def add_label_routes(app: FastAPI, on: Workers, uploads: Uploads) -> None:
    @app.get("/api/labels")
    async def summary() -> schemas.Labels:
        """The labels to choose from, and the latest edits."""
        return await on.gallery(lambda service: service.labels.summary())

    # The body is read as an upload is, since FastAPI would take one of any size.
    @app.post("/api/labels", openapi_extra={"requestBody": _NEW_LABEL})
    async def give(request: Request, content: Annotated[bytes, Depends(uploads.body)]) -> schemas.Edit:
        """Label cases. The edit is on disk when this answers."""
        # No form can send this type, and another origin's script would need a consent that it never gets.
        if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
            raise HTTPException(415, "Send the edit with the header Content-Type: application/json.")
        try:
            new = schemas.NewLabel.model_validate_json(content)
        except ValidationError as error:
            raise RequestValidationError(error.errors(include_input=False, include_context=False)) from None
        return await on.edits(lambda service: service.labels.give(new))

    @app.delete("/api/labels/{number}")
    async def undo(number: int) -> schemas.Edit:
        """Undo an edit, unless a later one has touched its cases."""
        return await on.edits(lambda service: service.labels.undo(number))

    @app.get("/api/labels/doubts")
    async def doubts(count: Count = 12) -> list[schemas.Doubt] | None:
        """The audit's doubts that nobody has answered; null before an audit."""
        return await on.survey(lambda service: service.labels.doubts(count))

    @app.get("/api/labels/next")
    async def suggestions(count: Count = 12, skip: Annotated[tuple[str, ...], Query()] = ()) -> list[schemas.CaseFacts]:
        """The unlabelled cases that are most useful to label, without those in `skip`."""
        return await on.survey(lambda service: service.labels.suggestions(count, list(skip)))

    @app.get("/api/labels/table", response_class=Csv)
    async def table() -> Response:
        """All cases with their present labels. The header `Run-Flags` has what `run` needs besides, URL-encoded."""
        content, flags = await on.survey(lambda service: service.labels.table())
        return Csv(content, headers={"run-flags": quote(shlex.join(flags))})
