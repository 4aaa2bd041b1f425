"""Start the web server for the `serve` command."""

import contextlib
import math
import secrets
import socket
from concurrent.futures import Future
from pathlib import Path

import uvicorn
from PIL import Image

from lookalike.api.model import Model, load, open_searcher
from lookalike.config.options import DEFAULT_LEVEL, BrowseOptions
from lookalike.console import note, warn
from lookalike.errors import LookalikeError
from lookalike.gallery.search import SearchOptions
from lookalike.inference.model_folder import holds_model
from lookalike.io.pictures import Picture
from lookalike.segment.accepted import RunMasks
from lookalike.server.app import create_app
from lookalike.server.guard import is_loopback
from lookalike.server.service import Service
from lookalike.server.workers import Filling
from lookalike.storage.label_log import refuse_labels_in_cache
from lookalike.storage.run_folder import RunFolder

_MOST_CONNECTIONS = 128


def open_service(
    model: Model | Path, hide_names: bool = False, device: str | None = None, edit: bool = False
) -> Service:
    searcher = open_searcher(model if isinstance(model, Model) else load(model, device=device))
    run = searcher.run
    # The first search is slow, so run one now and spare the user the wait.
    options = SearchOptions(per_class=int(run.predictor.exists()), level=DEFAULT_LEVEL)
    searcher.search(Picture(Path(), "", (64, 64), Image.new("RGB", (64, 64))), options)
    if (masks := RunMasks(run, device)).has_segmenter:
        masks.segmenter()
    service = Service(searcher, masks, hide_names or run.hides_names, edit)
    service.info(0)  # The first call of this is slow too, in a large gallery.
    return service


def serve(
    path: Path,
    host: str,
    port: int,
    token: str | None,
    hide_names: bool,
    edit: bool,
    max_upload_mb: float,
    device: str | None,
    cache_dir: Path | None,
    options: BrowseOptions,
) -> None:
    """Serve a run, or a folder or table of images, until the server is stopped.

    `cache_dir` and `options` apply only to a folder or table, whose gallery is built in the cache.
    """
    is_run = holds_model(path)
    if is_run and any(value is not None for value in options.values()):
        raise LookalikeError(
            f"{path} is a run, which already has a model and a gallery. Leave out the options that apply only when "
            "serving a folder or table of images."
        )
    if not 0 < max_upload_mb < math.inf:
        raise LookalikeError(f"--max-upload-mb must be a number above 0, not {max_upload_mb:g}.")
    if edit and not is_run:
        raise LookalikeError(
            f"The gallery of {path} would be kept in the cache, where edited labels could be lost. Make a run with "
            "`lookalike run DATA -o RUN`, and serve that with --edit."
        )
    if edit:
        refuse_labels_in_cache(RunFolder(path).label_edits)
    filling = None
    if not is_run:
        from lookalike.api.browsing import CachedGallery  # Imported late, since it needs the training code.

        gallery = CachedGallery(path, options, hide_names, device, cache_dir)
        filling = Filling(gallery.run, gallery.fill, lambda: open_service(gallery.model(), hide_names))
        note(f"The gallery is kept in {gallery.run.path}")
    # A token that the user chose may be used again, so it is never printed. A generated token is valid only until this
    # server stops.
    secret = token or secrets.token_hex(24)
    source = filling or open_service(path, hide_names, device, edit)
    app = create_app(source, secret, max_upload_mb, local_names_only=is_loopback(host) and not token)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise LookalikeError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        ) from error
    # Each connection inherits this option. Without it, every response waits 40 ms for a TCP acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not is_loopback(host):
        warn(
            "The connection is not encrypted. Outside a trusted network, put an HTTPS proxy or an SSH tunnel in front."
        )
    address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
    note(f"Serving {path} at {address}?token={'YOUR_TOKEN' if token else secret} (Ctrl-C stops it)")
    # The access log is off, since a URL can hold the token or a group's id.
    config = uvicorn.Config(app, log_level="warning", access_log=False, limit_concurrency=_MOST_CONNECTIONS, ws="none")
    server = uvicorn.Server(config)

    def end_if_failed(service: Future[Service]) -> None:
        server.should_exit = server.should_exit or service.cancelled() or bool(service.exception())

    with listener, contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        if filling:
            filling.service.add_done_callback(end_if_failed)
            filling.start()
            stack.callback(filling.stop)
        else:
            app.state.workers.prepare_map()
        server.run([listener])
    if filling and not filling.service.cancelled():
        filling.service.result()
