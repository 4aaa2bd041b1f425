"""Keeping names out of a comparison. Its cells are runs while they train, and then lose their working records."""

from collections.abc import Iterable
from pathlib import Path

import tomli_w

from lookalike.console import warn
from lookalike.data.settings import PATH_SETTINGS
from lookalike.evaluation.compare.cells import COSTS
from lookalike.planning.config import read_settings_file
from lookalike.settings import Table, flatten, nest
from lookalike.storage.atomic import remove, write_text
from lookalike.storage.run_caches import CACHE_RECORD
from lookalike.storage.run_folder import RunFolder

_NOT_RECORDED = "(not recorded)"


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


def without_private_values(settings: Table) -> Table:
    """A pattern may quote ids, and a path to local weights names folders. Only that they were given is recorded."""
    return nest({key: _NOT_RECORDED if _is_private(key, value) else value for key, value in flatten(settings).items()})


def with_private_values(recorded: Table, given: Table) -> Table:
    """The `recorded` settings, with the values that they lack taken from the settings that are `given` now."""
    now = flatten(given)
    return nest(
        {
            key: now[key] if value == _NOT_RECORDED else value
            for key, value in flatten(recorded).items()
            if value != _NOT_RECORDED or key in now
        }
    )


def _is_private(key: str, value: object) -> bool:
    is_local = key == "backbone.name" and (Path(str(value)).is_absolute() or Path(str(value)).expanduser().exists())
    return is_local or key in ("data.group_pattern", "start_from")


def hide_cells(cells: Iterable[Path]) -> None:
    """A trained cell keeps its model, its settings and its numbers. One that is not trained will begin anew."""
    for run in map(RunFolder, sorted(filter(Path.is_dir, cells))):
        if run.gallery.exists() or run.segmenter.exists():
            warn(f"{run.path} is in use as a run, so it keeps its names. Move it away before passing the rest on.")
        elif not (run.path / COSTS).exists():
            remove(run.path)
        elif run.marker.exists():
            settings = without_private_values(split_off_places(read_settings_file(run.config))[0])
            write_text(run.config, tomli_w.dumps(settings))
            for record in (
                run.split,
                run.card,
                run.report,
                run.predictions,
                run.inspection,
                run.inspection_findings,
                run.clusters,
                run.path / CACHE_RECORD,
                run.marker,
            ):
                remove(record)
