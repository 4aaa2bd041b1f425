"""The HTTP routes. Each route passes its request to a part of the service, on one of the worker threads."""

import shlex
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from lookalike.segment.accepted import RunLengths
from lookalike.server import schemas
from lookalike.server.searches import as_csv
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Filling, Workers

Count = Annotated[int, Query(ge=1, le=100)]
Body = TypeVar("Body", bound=BaseModel)
_FILE = {"schema": {"type": "string", "format": "binary"}}
TAKES_AN_IMAGE: dict[str, Any] = {"openapi_extra": {"requestBody": {"required": True, "content": {"image/*": _FILE}}}}


class Jpeg(Response):
    media_type = "image/jpeg"


class Png(Response):
    media_type = "image/png"


class Csv(Response):
    media_type = "text/csv"


def add_gallery_routes(app: FastAPI, workers: Workers, uploads: Uploads, filling: Filling | None) -> None:
    @app.get("/api/progress")
    async def progress() -> schemas.Progress:
        """Return how many images of the served folder or table have been added to the gallery so far."""
        if filling:
            return filling.progress
        cases = await workers.gallery(lambda service: service.count())
        return schemas.Progress(indexed=cases, total=cases, is_filling=False, has_failed=False)

    @app.get("/api/info")
    async def info() -> schemas.Info:
        """Return the number of cases in the gallery, the model's subspaces, and the columns that can be filtered."""
        return await workers.gallery(lambda service: service.info(uploads.most_bytes))

    @app.get("/api/condition")
    async def condition(text: Annotated[str, Query(max_length=1000)]) -> schemas.Condition:
        """Parse a filter such as `age>=50` into column, operator and value. A value that no case has is refused."""
        return await workers.gallery(lambda service: service.browsing.condition(text))

    @app.get("/api/cases")
    async def cases(asked: Annotated[schemas.Listing, Query()]) -> schemas.Shelves:
        """List the cases that pass the filters, grouped into facets (`shelves`) by a column's values or by cluster."""
        return await (workers.survey if asked.clusters else workers.gallery)(
            lambda service: service.browsing.shelves(asked)
        )

    @app.get("/api/cases/{case_id}")
    async def case(case_id: str) -> schemas.CaseFacts:
        """Return a case's label, its group, and the columns that were kept from the data table."""
        return await workers.gallery(lambda service: service.lookup.facts(case_id))

    @app.get("/api/layout")
    async def layout(asked: Annotated[schemas.Sorting, Query()]) -> schemas.Layout:
        """Return 2D map coordinates from 0 to 1 for the cases that pass the filters.

        Similar cases lie close together.
        """
        return await workers.map(lambda service: service.browsing.layout(asked))

    @app.get("/api/scale")
    async def scale() -> schemas.Scale:
        """Return the typical similarity of random cases and of nearest neighbours, at the default subspace weights."""
        return await workers.survey(lambda service: service.browsing.scale())


def add_search_routes(app: FastAPI, workers: Workers, uploads: Uploads) -> None:
    body = Depends(uploads.body)

    @app.post("/api/search", response_model=schemas.Found, **TAKES_AN_IMAGE)
    async def search(request: Request, image: Annotated[bytes, body], query: Annotated[schemas.Search, Query()]) -> Any:
        """Return the gallery cases nearest to the image in the request body.

        The response also counts their labels, and says whether the image is unlike the gallery. With the header
        `Accept: text/csv`, the cases are returned as a CSV table.
        """
        return _json_or_csv(await workers.model(lambda service: service.searches.search(image, query)), request)

    @app.get("/api/cases/{case_id}/search", response_model=schemas.Found)
    async def search_by_case(request: Request, case_id: str, query: Annotated[schemas.Search, Query()]) -> Any:
        """Return the cases nearest to a gallery case, using its stored embedding and leaving out the case and its
        group.
        """
        worker = workers.model if query.box or query.finding or query.mask or query.gallery_masks else workers.gallery
        return _json_or_csv(await worker(lambda service: service.searches.search(case_id, query)), request)

    @app.post("/api/predict", **TAKES_AN_IMAGE)
    async def predict(image: Annotated[bytes, body], query: Annotated[schemas.Level, Query()]) -> schemas.Predicted:
        """Return a calibrated probability of each class for the uploaded image, and the classes that cannot be ruled
        out.
        """
        return await workers.model(lambda service: service.searches.predict(image, query.level))

    @app.post("/api/explain/{case_id}", **TAKES_AN_IMAGE)
    async def explain(
        image: Annotated[bytes, body], case_id: str, asked: Annotated[schemas.Why, Query()]
    ) -> schemas.Explained:
        """Explain the similarity between the image in the request body (side a) and a gallery case (side b)."""
        return await workers.model(lambda service: service.searches.explain(image, case_id, asked))

    @app.get("/api/cases/{query_id}/explain/{case_id}")
    async def explain_cases(query_id: str, case_id: str, asked: Annotated[schemas.Why, Query()]) -> schemas.Explained:
        """Explain the similarity between two gallery cases: the query (side a) and the other case (side b)."""
        return await workers.model(lambda service: service.searches.explain(query_id, case_id, asked))

    @app.post("/api/evidence", **TAKES_AN_IMAGE)
    async def evidence(
        image: Annotated[bytes, body], asked: Annotated[schemas.WhyPredicted, Query()]
    ) -> schemas.PredictionMap:
        """Return a map of the regions of the uploaded image that speak for and against a class."""
        return await workers.model(lambda service: service.searches.evidence(image, asked))

    @app.get("/api/cases/{case_id}/evidence")
    async def evidence_in_case(case_id: str, asked: Annotated[schemas.WhyPredicted, Query()]) -> schemas.PredictionMap:
        """Return a map of the regions of a gallery case that speak for and against a class."""
        return await workers.model(lambda service: service.searches.evidence(case_id, asked))


def _json_or_csv(results: schemas.Found, request: Request) -> schemas.Found | Csv:
    # Without a byte order mark, Excel reads the file in the system's encoding and not as UTF-8.
    return Csv(as_csv(results).encode("utf-8-sig")) if request.headers.get("accept") == "text/csv" else results


def add_picture_routes(app: FastAPI, workers: Workers, uploads: Uploads) -> None:
    body = Depends(uploads.body)

    @app.post("/api/view", response_class=Jpeg, **TAKES_AN_IMAGE)
    async def view(image: Annotated[bytes, body], shown: Annotated[schemas.ShownCase, Query()]) -> Response:
        """Return the uploaded image as a JPEG, decoded as lookalike decodes it, since browsers cannot show every
        format.
        """
        return Jpeg(await workers.model(lambda service: service.pictures.upload(image, shown)))

    @app.post("/api/display", **TAKES_AN_IMAGE)
    async def display(image: Annotated[bytes, body]) -> schemas.Display:
        """Return the number of frames in the uploaded image, and its grey-level window if it has one."""
        return await workers.model(lambda service: service.pictures.display_of_image(image))

    @app.post("/api/mask", response_class=Png, **TAKES_AN_IMAGE)
    async def mask(image: Annotated[bytes, body]) -> Response:
        """Return the predicted mask of the uploaded image as a PNG of the same size, with the values 0 and 255."""
        return Png(await workers.model(lambda service: service.pictures.mask(image)))

    @app.get("/api/cases/{case_id}/preview", response_class=Jpeg)
    async def preview(case_id: str) -> Response:
        """Return the thumbnail that the gallery stores for a case."""
        return Jpeg(await workers.previews(lambda service: service.pictures.preview(case_id)))

    @app.get("/api/cases/{case_id}/image", response_class=Jpeg)
    async def image(case_id: str, shown: Annotated[schemas.ShownCase, Query()]) -> Response:
        """Return a large picture of a case from its original file, or from its thumbnail if the file is missing."""
        return Jpeg(
            await (workers.model if shown.mask else workers.files)(
                lambda service: service.pictures.image(case_id, shown)
            )
        )

    @app.get("/api/cases/{case_id}/display")
    async def display_of_case(case_id: str, number: Annotated[int, Query(ge=0)] = 0) -> schemas.Display:
        """Return how many images a case has, their grey-level window, and the slide that holds image `number`."""
        return await workers.files(lambda service: service.pictures.display_of_case(case_id, number))

    @app.get("/api/cases/{case_id}/slide", response_class=Jpeg)
    async def slide(case_id: str, asked: Annotated[schemas.Region, Query()]) -> Response:
        """Return a rectangular region of the whole-slide image that the case belongs to."""
        return Jpeg(await workers.files(lambda service: service.pictures.region(case_id, asked)))


def _takes_json(kind: type[BaseModel]) -> dict[str, Any]:
    content = {"application/json": {"schema": kind.model_json_schema()}}
    return {"openapi_extra": {"requestBody": {"required": True, "content": content}}}


def _parsed(kind: type[Body], request: Request, content: bytes) -> Body:
    """Parse a body that was read like an upload, with its size limit, since FastAPI would accept a body of any size."""
    # This blocks cross-site requests. An HTML form cannot send this content type, and a script from another origin
    # would need a CORS permission that the server never gives.
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "Send the edit with the header Content-Type: application/json.")
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_input=False, include_context=False)) from None


def add_mask_routes(app: FastAPI, workers: Workers, uploads: Uploads) -> None:
    body = Depends(uploads.body)

    @app.get("/api/masks")
    async def accepted(page: Annotated[schemas.Page, Query()]) -> schemas.MaskEdits:
        """List the accepted masks that have not been undone, the latest first."""
        return await workers.gallery(lambda service: service.mask_editing.summary(page))

    @app.get("/api/masks/doubts")
    async def doubtful(asked: Annotated[schemas.DoubtsWanted, Query()]) -> schemas.DoubtfulMasks:
        """Return the cases whose predicted masks are most doubtful, among those that have been checked so far."""
        return await workers.model(lambda service: service.mask_editing.doubts(asked))

    @app.post("/api/masks/sam", status_code=204)
    async def load_sam() -> None:
        """Load SAM, and download it first if necessary, so that the first correction need not wait for that."""
        await workers.sam(lambda service: service.mask_editing.prepare())

    @app.delete("/api/masks/{number}")
    async def undo_mask(number: int) -> schemas.MaskEdit:
        """Undo the acceptance of a mask, unless a later edit has changed the same image."""
        return await workers.edits(lambda service: service.mask_editing.undo(number))

    @app.put("/api/masks/{number}")
    async def redo_mask(number: int) -> schemas.MaskEdit:
        """Accept a mask again whose edit was recently undone on this server. The edit gets a new number."""
        return await workers.edits(lambda service: service.mask_editing.redo(number))

    @app.get("/api/cases/{case_id}/mask")
    async def mask_of_case(case_id: str, image: Annotated[schemas.ImageOfCase, Query()]) -> schemas.EditableMask:
        """Return an image's accepted mask, or else its predicted mask, as run lengths."""
        return await workers.model(lambda service: service.mask_editing.mask(case_id, image.number))

    @app.put("/api/cases/{case_id}/mask", **_takes_json(schemas.NewMask))
    async def accept(
        request: Request, content: Annotated[bytes, body], case_id: str, image: Annotated[schemas.ImageOfCase, Query()]
    ) -> schemas.MaskEdit:
        """Accept a mask for an image. It has been saved to disk when the response is sent."""
        new = _parsed(schemas.NewMask, request, content)
        return await workers.edits(lambda service: service.mask_editing.accept(case_id, image.number, new))

    @app.post("/api/cases/{case_id}/correction", **_takes_json(schemas.Correction))
    async def correct(
        request: Request, content: Annotated[bytes, body], case_id: str, view: Annotated[schemas.ImageInView, Query()]
    ) -> RunLengths:
        """Return a mask after SAM has applied a box and clicks. Without any, this only prepares SAM for the image."""
        asked = _parsed(schemas.Correction, request, content)
        return await workers.sam(lambda service: service.mask_editing.correct(case_id, view, asked))

    @app.post("/api/cases/{case_id}/carry", **_takes_json(schemas.Carrying))
    async def carry(
        request: Request, content: Annotated[bytes, body], case_id: str, view: Annotated[schemas.ImageInView, Query()]
    ) -> RunLengths | None:
        """Carry an object into the slice `number`. Return that slice's new mask and the object alone, or null if the
        object has ended.
        """
        asked = _parsed(schemas.Carrying, request, content)
        return await workers.sam(lambda service: service.mask_editing.carry(case_id, view, asked))


def add_label_routes(app: FastAPI, workers: Workers, uploads: Uploads) -> None:
    @app.get("/api/labels")
    async def summary() -> schemas.Labels:
        """Return the labels that can be given to a case, and the latest label edits."""
        return await workers.gallery(lambda service: service.labels.summary())

    @app.post("/api/labels", **_takes_json(schemas.NewLabel))
    async def give(request: Request, content: Annotated[bytes, Depends(uploads.body)]) -> schemas.Edit:
        """Give a label to some cases. The edit has been saved to disk when the response is sent."""
        new = _parsed(schemas.NewLabel, request, content)
        return await workers.edits(lambda service: service.labels.give(new))

    @app.delete("/api/labels/{number}")
    async def undo(number: int) -> schemas.Edit:
        """Undo a label edit, unless a later edit has changed any of the same cases."""
        return await workers.edits(lambda service: service.labels.undo(number))

    @app.put("/api/labels/{number}")
    async def redo(number: int) -> schemas.Edit:
        """Make an edit again that was recently undone on this server. The edit gets a new number."""
        return await workers.edits(lambda service: service.labels.redo(number))

    @app.get("/api/labels/edits")
    async def edits(page: Annotated[schemas.Page, Query()]) -> schemas.Edits:
        """List the edits that have not been undone, the latest first, each with the first few cases that it changed."""
        return await workers.survey(lambda service: service.labels.edits(page))

    @app.get("/api/labels/edits/{number}")
    async def changes(number: int, page: Annotated[schemas.Page, Query()]) -> list[schemas.Change]:
        """List the cases that one edit changed, with their old and new labels."""
        return await workers.survey(lambda service: service.labels.changes(number, page))

    @app.get("/api/labels/doubts")
    async def doubts(count: Count = 12) -> list[schemas.Doubt] | None:
        """Return the labels that `lookalike audit` doubted and nobody has reviewed yet, or null if no audit has run."""
        return await workers.survey(lambda service: service.labels.doubts(count))

    @app.get("/api/labels/next")
    async def suggestions(count: Count = 12, skip: Annotated[tuple[str, ...], Query()] = ()) -> list[schemas.CaseFacts]:
        """Return the unlabelled cases that are most useful to label next, leaving out the ids in `skip`."""
        return await workers.survey(lambda service: service.labels.suggestions(count, list(skip)))

    @app.get("/api/labels/table", response_class=Csv)
    async def table() -> Response:
        """Return all cases with their current labels as CSV. The response header `Run-Flags` holds the flags that
        `lookalike run` needs to read the table, URL-encoded.
        """
        content, flags = await workers.survey(lambda service: service.labels.table())
        return Csv(content, headers={"run-flags": quote(shlex.join(flags))})
