"""The routes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.responses import JSONResponse

from lookalike.errors import LookalikeError
from lookalike.planning.options import DEFAULT_UPLOAD_MB
from lookalike.server import schemas
from lookalike.server.filling import Filling
from lookalike.server.guard import Guard
from lookalike.server.service import Service
from lookalike.server.static_files import PageFiles
from lookalike.server.uploads import Uploads

T = TypeVar("T")
Outlined = Annotated[bool, Query(description="Draw the predicted mask on the image.")]

_FILE = {"schema": {"type": "string", "format": "binary"}}
_TAKES_AN_IMAGE: dict[str, Any] = {"openapi_extra": {"requestBody": {"required": True, "content": {"image/*": _FILE}}}}


class Jpeg(Response):
    media_type = "image/jpeg"


class Png(Response):
    media_type = "image/png"


def create_app(source: Service | Filling, token: str | None, max_upload_mb: float = DEFAULT_UPLOAD_MB) -> FastAPI:
    # FastAPI's own pages of documentation load from a CDN, so they are off.
    app = FastAPI(title="lookalike", summary="A research tool, not a medical device.", docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token)
    uploads = Uploads(round(max_upload_mb * 1e6))
    body = Depends(uploads.body)
    # One image at a time bounds the memory, and the model uses every core anyway.
    model_thread, gallery_thread, map_thread = (ThreadPoolExecutor(1) for _ in range(3))

    async def service() -> Service:
        # Shielded, since a client that leaves would cancel it for all.
        return await asyncio.shield(asyncio.wrap_future(source.service)) if isinstance(source, Filling) else source

    async def on(thread: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(thread, work, await service(), *arguments)

    @app.exception_handler(LookalikeError)
    async def refuse(request: Request, error: LookalikeError) -> Response:
        if isinstance(source, Filling) and source.service.done() and source.service.exception():
            return JSONResponse({"detail": "The gallery could not be made. The terminal says why."}, 503)
        return JSONResponse({"detail": (await service()).names.refusal(error)}, 400)

    @app.get("/api/progress")
    async def progress() -> schemas.Progress:
        """How far the gallery of a folder or table has filled."""
        if isinstance(source, Filling):
            return source.progress
        cases = await on(gallery_thread, Service.count)
        return schemas.Progress(indexed=cases, total=cases, is_filling=False, has_failed=False)

    @app.get("/api/info")
    async def info() -> schemas.Info:
        """The size of the gallery, the subspaces, and what can be filtered."""
        return await on(gallery_thread, Service.info, uploads.most_bytes)

    @app.post("/api/search", **_TAKES_AN_IMAGE)
    async def search(image: Annotated[bytes, body], query: Annotated[schemas.Search, Query()]) -> schemas.Found:
        """The nearest cases to the image in the body, their vote, and whether it is unlike the gallery."""
        return await on(model_thread, Service.search, image, query)

    @app.post("/api/predict", **_TAKES_AN_IMAGE)
    async def predict(image: Annotated[bytes, body], query: Annotated[schemas.Level, Query()]) -> schemas.Predicted:
        """A calibrated probability for each class, and the classes that cannot be ruled out."""
        return await on(model_thread, Service.predict, image, query.level)

    @app.post("/api/explain/{case_id}", **_TAKES_AN_IMAGE)
    async def explain(
        image: Annotated[bytes, body], case_id: str, focus: Annotated[schemas.Focus, Query()]
    ) -> schemas.Explained:
        """Why the image in the body, a, is like the case, b."""
        return await on(model_thread, Service.explain, image, case_id, focus)

    @app.post("/api/view", response_class=Jpeg, **_TAKES_AN_IMAGE)
    async def view(image: Annotated[bytes, body], mask: Outlined = False) -> Response:
        """The image in the body as lookalike reads it, since a browser cannot show every format."""
        return Jpeg(await on(model_thread, Service.view, image, mask))

    @app.post("/api/mask", response_class=Png, **_TAKES_AN_IMAGE)
    async def mask(image: Annotated[bytes, body]) -> Response:
        """The predicted mask of the image in the body, at its own size, as 0 and 255."""
        return Png(await on(model_thread, Service.mask, image))

    @app.get("/api/cases/{case_id}")
    async def case(case_id: str) -> schemas.CaseFacts:
        """A case's label, group and kept columns."""
        return await on(gallery_thread, Service.case, case_id)

    @app.get("/api/cases/{case_id}/preview", response_class=Jpeg)
    async def preview(case_id: str) -> Response:
        """The small picture that the gallery keeps."""
        return Jpeg(await on(gallery_thread, Service.preview, case_id))

    @app.get("/api/cases/{case_id}/image", response_class=Jpeg)
    async def image(case_id: str, mask: Outlined = False, number: int | None = None) -> Response:
        """A larger picture, if the case's file is still there. Of many images, that with this number, from 0."""
        return Jpeg(await on(model_thread, Service.image, case_id, mask, number))

    @app.get("/api/map")
    async def gallery_map() -> list[schemas.Point]:
        """A sample of the gallery on a plane from 0 to 1, with similar cases close together."""
        return await on(map_thread, Service.layout)

    app.mount("/", PageFiles())
    return app
