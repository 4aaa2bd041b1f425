"""Read request bodies into memory, never onto disk, with a limit on their size and on their total."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from lookalike.api.uploads import unpacked_size

_LARGEST_AT_ONCE = 2
_SECONDS_OF_SILENCE = 30


class Uploads:
    """Limits the memory that uploads take. A body is not read until all of it fits, so its sender has to wait."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self._free, self._freed = _LARGEST_AT_ONCE * most_bytes, asyncio.Condition()

    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the request's body, as a FastAPI dependency, and keep its memory reserved until the request is
        answered.
        """
        size = self._announced_size(request)
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(
                415, "Send the image itself as the request's body, not a form: curl --data-binary @image."
            )
        async with self._room_for(size):
            if unpacked_size(content := await self._read(request, size)) > self.most_bytes:
                raise self._too_large()
            yield content

    def _announced_size(self, request: Request) -> int:
        """Return how many bytes to reserve for the body. A chunked body has no stated size, so it gets the maximum."""
        text = request.headers.get("content-length", str(self.most_bytes))
        if not (text.isascii() and text.isdecimal()):
            raise HTTPException(400, "The header Content-Length must be the image's size in bytes.")
        if float(text) > self.most_bytes:
            raise self._too_large()
        return self.most_bytes if "transfer-encoding" in request.headers else int(float(text))

    @asynccontextmanager
    async def _room_for(self, size: int) -> AsyncIterator[None]:
        async with self._freed:
            await self._freed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            async with self._freed:
                self._freed.notify_all()

    async def _read(self, request: Request, size: int) -> bytes:
        body, clock = io.BytesIO(), asyncio.get_running_loop().time
        try:
            # The timeout stops a stalled sender from keeping its reserved memory for ever.
            async with asyncio.timeout(_SECONDS_OF_SILENCE) as silence:
                async for chunk in request.stream():
                    if body.tell() + len(chunk) > size:
                        raise self._too_large()
                    body.write(chunk)
                    silence.reschedule(clock() + _SECONDS_OF_SILENCE)
        except ClientDisconnect:
            raise HTTPException(400, "The upload was broken off. Send it again.") from None
        except TimeoutError:
            detail = f"The upload stalled for {_SECONDS_OF_SILENCE} seconds. Send it again."
            raise HTTPException(408, detail, {"connection": "close"}) from None
        return body.getvalue()

    def _too_large(self) -> HTTPException:
        return HTTPException(
            413,
            f"The image is larger than this server's limit of {self.most_bytes / 1e6:g} MB. "
            "Send a smaller one, or serve with a higher --max-upload-mb.",
        )
