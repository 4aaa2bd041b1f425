"""A gallery that fills in the background while it is served."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from lookalike.console import note, warn
from lookalike.gallery.store import Gallery
from lookalike.gallery.updating import Watch
from lookalike.server.schemas import Progress
from lookalike.server.service import Service
from lookalike.storage.run_folder import RunFolder


class _Stopped(BaseException):
    pass


@dataclass
class Filling:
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
