"""The page's own files."""

from pathlib import Path
from typing import Any

from starlette.responses import Response
from starlette.staticfiles import PathLike, StaticFiles

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}


class PageFiles(StaticFiles):
    """Starlette asks `mimetypes`, which on Windows asks the registry. A browser refuses a script of a wrong type."""

    def __init__(self) -> None:
        super().__init__(directory=Path(__file__).with_name("static"), html=True)

    def file_response(self, full_path: PathLike, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(full_path, *arguments, **options)
        if media_type := _MEDIA_TYPES.get(Path(full_path).suffix):
            response.headers["content-type"] = f"{media_type}; charset=utf-8"
        return response
