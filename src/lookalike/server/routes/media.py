"""Bodies that are not JSON."""

from typing import Any

from fastapi import Response

_FILE = {"schema": {"type": "string", "format": "binary"}}
TAKES_AN_IMAGE: dict[str, Any] = {"openapi_extra": {"requestBody": {"required": True, "content": {"image/*": _FILE}}}}


class Jpeg(Response):
    media_type = "image/jpeg"


class Png(Response):
    media_type = "image/png"


class Csv(Response):
    media_type = "text/csv"
