"""The `relocate` command."""

import os
from dataclasses import replace
from pathlib import Path

from lookalike.console import note, warn
from lookalike.data.dataset import Dataset
from lookalike.data.images.archives import file_of
from lookalike.data.images.files import absolute
from lookalike.data.moved_images import Move, find_move
from lookalike.data.settings import PATH_SETTINGS
from lookalike.data.split_file import being_withdrawn, read_split, write_split
from lookalike.errors import LookalikeError, some_of
from lookalike.gallery.moving import move_cases
from lookalike.gallery.store import Gallery
from lookalike.gallery.upkeep import build_index
from lookalike.models.saving import open_encoder
from lookalike.planning.config import read_config, write_config
from lookalike.settings import Table, updated
from lookalike.storage.run_folder import RunFolder, locked


def relocate(run: RunFolder, folder: Path) -> None:
    run.read_manifest()
    with locked(run.path):
        if being_withdrawn(run.path):
            raise LookalikeError(f"A removal has not ended. Finish it with `lookalike remove {run.path}`.")
        manifest, samples, config = run.read_manifest(), read_split(run.split).samples, read_config(run.config)
        if not samples:
            raise LookalikeError(
                f"{run.path} has no split, or all its images were withdrawn. `lookalike index` finds moved cases."
            )
        move = find_move(samples, absolute(folder))
        moved = [replace(sample, path=move.image(sample.path, sample.digest)) for sample in samples]
        paths = _moved_settings(config.table()["data"], move, [one.path for one in moved if file_of(one.path).exists()])
        write_config(run.config, updated(config, data=updated(config.data, **paths)))
        manifest.asked.get("data", {}).update(paths)  # A run that hides names has these only in its config.
        run.write_manifest(replace(manifest, skipped={str(move(name)): why for name, why in manifest.skipped.items()}))
        cases = 0
        if Gallery.exists(run.gallery):
            encoder = open_encoder(run.path, "cpu")
            cases = move_cases(gallery := Gallery(run.gallery, encoder.identity), move)
            build_index(gallery, run, encoder)
        # Last, so that the same command finishes the work after a kill.
        write_split(run.split, Dataset(moved))
    count = sum(old != new for old, new in zip(samples, moved, strict=True))
    note(
        f"{count:,} of the run's images and {cases:,} of its gallery's cases have moved from {move.old} to {move.new}."
    )
    if missing := [sample.path for sample in moved if not file_of(sample.path).exists()]:
        warn(f"{len(missing):,} images are still missing: {some_of(missing, 3)}. Repeat this with their folder.")


def _moved_settings(data: Table, move: Move, images: list[Path]) -> Table:
    paths = {key: str(move(data[key])) for key in PATH_SETTINGS if key in data}
    table = Path(paths["source"])
    if not table.is_dir() and not all(image.is_relative_to(paths.get("images", table.parent)) for image in images):
        paths["images"] = os.path.commonpath({image.parent for image in images})
    return paths
