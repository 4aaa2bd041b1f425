"""A comparison with --hide-names, whose whole folder can be passed on once it has finished."""

from pathlib import Path

import tomli_w

from lookalike.console import warn
from lookalike.data.settings import PATH_SETTINGS
from lookalike.errors import without_names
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


def split_off_paths(settings: Table) -> tuple[Table, Table]:
    """The settings without where the data lie, and that alone."""
    data = dict(settings.get("data", {}))
    paths = {key: data.pop(key) for key in PATH_SETTINGS if key in data}
    return settings | {"data": data}, {"data": paths}


def without_data_names(result: Table) -> Table:
    return result | {
        "data": "these data",
        "failures": [failure | {"reason": without_names(failure["reason"])} for failure in result["failures"]],
        "warnings": list(dict.fromkeys(map(without_names, result["warnings"]))),
    }


def hide_cells(folder: Path) -> None:
    """A trained cell keeps its model, its settings and its numbers. One that is not trained will begin anew."""
    for run in map(RunFolder, sorted(filter(Path.is_dir, folder.glob("*-seed*")))):
        if run.gallery.exists() or run.segmenter.exists():
            warn(f"{run.path} is in use as a run, so it keeps its names. Move it away before passing the rest on.")
        elif not (run.path / COSTS).exists():
            remove(run.path)
        elif run.marker.exists():
            write_text(run.config, tomli_w.dumps(split_off_paths(read_settings_file(run.config))[0]))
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
