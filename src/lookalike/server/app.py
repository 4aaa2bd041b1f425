"""The application: its guard, its routes and its page."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from lookalike.errors import LookalikeError
from lookalike.gallery.case import NoSuchCase
from lookalike.planning.options import DEFAULT_UPLOAD_MB
from lookalike.server.filling import Filling
from lookalike.server.guard import Guard
from lookalike.server.routes import gallery, labels, pictures, searches
from lookalike.server.service import Service
from lookalike.server.static_files import PageFiles
from lookalike.server.uploads import Uploads
from lookalike.server.workers import Workers, service_of


def create_app(
    source: Service | Filling,
    token: str | None,
    max_upload_mb: float = DEFAULT_UPLOAD_MB,
    local_names_only: bool = False,
) -> FastAPI:
    # FastAPI's own pages of documentation load from a CDN, so they are off.
    app = FastAPI(title="lookalike", summary="A research tool, not a medical device.", docs_url=None, redoc_url=None)
    app.add_middleware(Guard, token=token, local_names_only=local_names_only)
    uploads, app.state.workers = Uploads(round(max_upload_mb * 1e6)), (workers := Workers(source))

    @app.exception_handler(LookalikeError)
    async def refuse(request: Request, error: LookalikeError) -> Response:
        if isinstance(source, Filling) and source.service.done() and source.service.exception():
            return JSONResponse({"detail": "The gallery could not be made. The terminal says why."}, 503)
        detail = (await service_of(source)).names.refusal(error)
        return JSONResponse({"detail": detail}, 404 if isinstance(error, NoSuchCase) else 400)

    gallery.add_routes(app, workers, uploads, source if isinstance(source, Filling) else None)
    for routes in (searches, pictures, labels):
        routes.add_routes(app, workers, uploads)
    app.mount("/", PageFiles())
    return app
