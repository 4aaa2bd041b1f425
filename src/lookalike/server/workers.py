"""The server's threads: the workers that answer requests, and the one that fills a gallery while it is served."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from lookalike.console import note, warn
from lookalike.gallery.store import Gallery
from lookalike.gallery.updating import Watch
from lookalike.server.schemas import Progress
from lookalike.server.service import Service
from lookalike.storage.run_folder import RunFolder

T = TypeVar("T")


class _Stopped(BaseException):
    pass


@dataclass
class Filling:
    """A gallery that fills in the background while it is served."""

    run: RunFolder
    fill: Callable[[Watch], None]
    open_service: Callable[[], Service]

    def __post_init__(self) -> None:
        self.service: Future[Service] = Future()
        """There once the gallery has its first cases."""
        self.progress = Progress(indexed=0, total=0, is_filling=True, has_failed=False)
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._work)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """After the current batch. What is in the gallery stays."""
        self._stop.set()
        self._thread.join()

    def _work(self) -> None:
        try:
            self.fill(self._watch)
            self._watch(self.progress.total, self.progress.total)
            note("The gallery is complete.")
        except _Stopped:
            self.service.cancel()
        except Exception as error:
            self.progress.has_failed = True
            if self.service.done():
                warn(f"The gallery stays incomplete. {error}")
            else:
                self.service.set_exception(error)
        self.progress.is_filling = False

    def _watch(self, done: int, total: int) -> None:
        if self._stop.is_set():
            raise _Stopped
        self.progress.indexed, self.progress.total = done, total
        if not self.service.done() and Gallery.exists(self.run.gallery):
            self.service.set_result(self.open_service())


class Worker:
    """A thread that does one thing at a time, which bounds the memory."""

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
