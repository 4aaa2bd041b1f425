"""Turning SIGTERM, with which a cluster takes its machine back, into a request to stop after the step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def termination_request() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM sets. If it is set at the end, the signal then has its usual effect."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    usual = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, usual or signal.SIG_DFL)
    if asked.is_set():
        signal.raise_signal(signal.SIGTERM)
