"""The `serve` command's flags."""

import os
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from lookalike.cli import arguments as arg
from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.planning.options import DEFAULT_UPLOAD_MB, BrowseOptions
from lookalike.storage.run_folder import RunFolder


def serve(
    run: Annotated[Path, Parameter(help="A run's folder; or a folder of images or a table, which need no labels.")],
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: Annotated[str | None, Parameter(env_var="LOOKALIKE_TOKEN")] = None,
    hide_names: arg.Flag = False,
    edit: arg.Flag = False,
    max_upload_mb: float = DEFAULT_UPLOAD_MB,
    options: Annotated[BrowseOptions | None, Parameter(name="*")] = None,
    device: arg.Device = None,
    plugins: arg.Plugins = None,
) -> None:
    """Serve the web page and the HTTP API.

    Parameters
    ----------
    host
        The address to listen on. By default only this machine can connect.
    port
        The port; 0 takes any free one.
    token
        A secret that every client must show. By default one is generated, and printed in the address.
    hide_names
        Keep file names and group ids out of the page and the API.
    edit
        Let the page label cases. The edits go to a log in the run, and no file of yours is changed.
    max_upload_mb
        The largest image to accept. Uploads take at most twice this much memory together.
    """
    from lookalike.models.saving import holds_model
    from lookalike.server.serving import serve

    def browse() -> tuple[RunFolder, Any]:
        from lookalike.commands.browse import Browsing

        browsing = Browsing(run, options or BrowseOptions(), hide_names, device)
        return browsing.run, browsing.fill

    if token and token != os.environ.get("LOOKALIKE_TOKEN"):
        warn("Other users of this machine can read --token in the list of processes. Set LOOKALIKE_TOKEN instead.")
    arg.import_plugins(plugins)
    if (is_run := holds_model(run)) and options and options != BrowseOptions(cache_dir=options.cache_dir):
        raise LookalikeError(f"{run} has its model and its gallery. Leave out the options that are for DATA.")
    serve(run, host, port, token, hide_names, device, max_upload_mb, None if is_run else browse, edit)
