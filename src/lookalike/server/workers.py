"""The server's threads: workers that answer requests, and a thread that fills a gallery while it is served."""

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
        """A future that resolves to the service as soon as the gallery has its first cases."""
        self.progress = Progress(indexed=0, total=0, is_filling=True, has_failed=False)
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._work)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Stop filling after the current batch. The cases that were already added stay in the gallery."""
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
                warn(f"Adding images failed, so the gallery stays incomplete. {error}")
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
    """A thread that handles one request at a time, which limits the server's use of memory."""

    def __init__(self, source: Service | Filling) -> None:
        self._source, self.thread = source, ThreadPoolExecutor(1)

    async def __call__(self, work: Callable[[Service], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.thread, work, await service_of(self._source))


class Workers:
    """One worker for each kind of request, so that slow requests do not delay quick ones."""

    def __init__(self, source: Service | Filling) -> None:
        self._source = source
        self.model = Worker(source)
        """The worker for uploads, and for every other request that runs a network."""
        self.gallery = Worker(source)
        """The worker for quick reads from the gallery."""
        self.previews = Worker(source)
        """The worker for thumbnails, which are requested by the hundred and must not delay a search."""
        self.files = Worker(source)
        """The worker that reads cases' image files, so that stepping through a series never waits for an explanation.
        """
        self.survey = Worker(source)
        """The worker for requests that read all embeddings in the gallery."""
        self.map = Worker(source)
        self.edits = Worker(source)
        """The worker for label edits, which may have to wait while another process edits labels."""
        self.sam = Worker(source)
        """The worker for the mask editor's boxes and clicks, which must not wait for a search."""

    def prepare_map(self) -> None:
        """Start computing the gallery's map in the background, since it takes some seconds."""
        if isinstance(self._source, Service):
            self.map.thread.submit(self._source.browsing.overview.plane)


async def service_of(source: Service | Filling) -> Service:
    # The future is shielded, since one client that disconnects would otherwise cancel it for all clients.
    return await asyncio.shield(asyncio.wrap_future(source.service)) if isinstance(source, Filling) else source
