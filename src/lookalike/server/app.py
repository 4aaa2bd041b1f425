"""Assemble the FastAPI application from the access guard, the routes and the web page's files."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.staticfiles import PathLike, StaticFiles

from lookalike.config.options import DEFAULT_UPLOAD_MB
from lookalike.errors import LookalikeError
from lookalike.gallery.labelling import LabelsInTheWay
from lookalike.gallery.store import NoSuchCase
from lookalike.server import routes
from lookalike.server.guard import Guard
from lookalike.server.service import Service
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Filling, Workers, service_of

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


class PageFiles(StaticFiles):
    """Serves the web page's files with fixed media types.

    Starlette takes the types from `mimetypes`, which on Windows reads them from the registry, where they can be wrong.
    A browser refuses a script that has the wrong type.
    """

    def __init__(self) -> None:
        super().__init__(directory=Path(__file__).with_name("static"), html=True)

    def file_response(self, full_path: PathLike, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(full_path, *arguments, **options)
        if media_type := _MEDIA_TYPES.get(Path(full_path).suffix):
            response.headers["content-type"] = f"{media_type}; charset=utf-8"
        return response


def create_app(
    source: Service | Filling,
    token: str | None,
    max_upload_mb: float = DEFAULT_UPLOAD_MB,
    local_names_only: bool = False,
) -> FastAPI:
    # FastAPI's documentation pages are switched off, because they load scripts from the internet.
    app = FastAPI(title="lookalike", summary="A research tool, not a medical device.", docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token, local_names_only=local_names_only)
    uploads, app.state.workers = Uploads(round(max_upload_mb * 1e6)), (workers := Workers(source))

    @app.exception_handler(LookalikeError)
    async def refuse(request: Request, error: LookalikeError) -> Response:
        if isinstance(source, Filling) and source.service.done() and source.service.exception():
            return JSONResponse(
                {"detail": "The gallery could not be built. The server's terminal shows the cause."}, 503
            )
        detail = (await service_of(source)).names.refusal(error)
        if isinstance(error, LabelsInTheWay):
            return JSONResponse({"detail": detail, "labels": error.labels, "unlabelled": error.unlabelled}, 409)
        return JSONResponse({"detail": detail}, 404 if isinstance(error, NoSuchCase) else 400)

    routes.add_gallery_routes(app, workers, uploads, source if isinstance(source, Filling) else None)
    routes.add_search_routes(app, workers, uploads)
    routes.add_picture_routes(app, workers, uploads)
    routes.add_label_routes(app, workers, uploads)
    routes.add_mask_routes(app, workers, uploads)
    app.mount("/", PageFiles())
    return app
