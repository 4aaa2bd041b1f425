"""The cells of a comparison are runs, with working records. With --hide-names they lose those once they are done."""

from pathlib import Path

import tomli_w

from lookalike.console import warn
from lookalike.data.settings import PATH_SETTINGS
from lookalike.evaluation.compare.cells import COSTS
from lookalike.planning.config import read_settings_file
from lookalike.settings import Table
from lookalike.storage.atomic import remove, write_text
from lookalike.storage.run_folder import RunFolder


def split_off_flag(settings: Table) -> tuple[Table, bool]:
    """The flag changes no result, so it is no setting of a cell, and may be added to a comparison that has begun."""
    data = dict(settings.get("data", {}))
    hides = bool(data.pop("hide_names", False))
    return settings | {"data": data}, hides


def split_off_places(settings: Table) -> tuple[Table, Table]:
    """The settings without the data's paths and the device, which change no result, and then those alone."""
    data, hardware = dict(settings.get("data", {})), dict(settings.get("hardware", {}))
    paths = {key: data.pop(key) for key in PATH_SETTINGS if key in data}
    device = {"hardware": {"device": hardware.pop("device")}} if "device" in hardware else {}
    rest = {key: value for key, value in settings.items() if key != "hardware"} | {"data": data}
    return rest | ({"hardware": hardware} if hardware else {}), {"data": paths} | device


def hide_cells(folder: Path) -> None:
    """A trained cell keeps its model, its settings and its numbers. One that is not trained will begin anew."""
    for run in map(RunFolder, sorted(filter(Path.is_dir, folder.glob("*-seed*")))):
        if run.gallery.exists() or run.segmenter.exists():
            warn(f"{run.path} is in use as a run, so it keeps its names. Move it away before passing the rest on.")
        elif not (run.path / COSTS).exists():
            remove(run.path)
        elif run.marker.exists():
            write_text(run.config, tomli_w.dumps(split_off_places(read_settings_file(run.config))[0]))
            for record in (
                run.split,
                run.card,
                run.report,
                run.predictions,
                run.inspection,
                run.inspection_findings,
                run.clusters,
                run.marker,
            ):
                remove(record)
