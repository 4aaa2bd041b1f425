"""The threads on which answers are worked out. Each does one thing at a time, which bounds the memory."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from lookalike.server.filling import Filling
from lookalike.server.service import Service

T = TypeVar("T")


class Worker:
    def __init__(self, source: Service | Filling) -> None:
        self._source, self.thread = source, ThreadPoolExecutor(1)

    async def __call__(self, work: Callable[[Service], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.thread, work, await service_of(self._source))


class Workers:
    def __init__(self, source: Service | Filling) -> None:
        self._source = source
        self.model = Worker(source)
        """For uploads, and all else that runs a network."""
        self.gallery = Worker(source)
        """For quick reads."""
        self.previews = Worker(source)
        """They come by the hundred, and must not hold up a search."""
        self.files = Worker(source)
        """For the pictures of cases, so that stepping through a series does not wait for an explanation."""
        self.survey = Worker(source)
        """For what reads all vectors."""
        self.map = Worker(source)
        self.edits = Worker(source)
        """An edit may have to wait for another process's."""

    def prepare_map(self) -> None:
        """It takes seconds, which can pass while the user opens the page."""
        if isinstance(self._source, Service):
            self.map.thread.submit(self._source.browsing.overview.plane)


async def service_of(source: Service | Filling) -> Service:
    # Shielded, since a client that leaves would cancel it for all.
    return await asyncio.shield(asyncio.wrap_future(source.service)) if isinstance(source, Filling) else source
