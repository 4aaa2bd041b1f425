"""The commands that keep a run up to date when images are withdrawn or moved: `remove` and `relocate`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lookalike.config.settings import read_config, write_config
from lookalike.console import note, warn
from lookalike.data.dataset import Case, Dataset
from lookalike.data.patients import warn_of_mixed_groups
from lookalike.data.settings import PATH_SETTINGS
from lookalike.data.split_file import Move, being_withdrawn, find_move, read_split, split_samples, write_split
from lookalike.errors import LookalikeError, Message, some_of, without_names
from lookalike.gallery.maintenance import require_hard_links
from lookalike.gallery.removal import erase, find_withdrawal
from lookalike.gallery.store import Gallery
from lookalike.gallery.updating import move_cases
from lookalike.gallery.upkeep import build_index
from lookalike.io.archives import file_of
from lookalike.io.files import absolute
from lookalike.networks.encoder import TorchEncoder
from lookalike.networks.saving import open_encoder
from lookalike.report.masks import drop_stored_mask_names
from lookalike.settings import Table, updated
from lookalike.storage import atomic
from lookalike.storage.cache import Cache
from lookalike.storage.label_log import LabelLog
from lookalike.storage.manifest import Manifest, Withdrawal
from lookalike.storage.run_folder import RunFolder, locked
from lookalike.storage.versions import read_json


@dataclass(frozen=True)
class Removal:
    removed: list[str]
    """The images' paths."""
    copies: list[str]
    """Those of them that were not named, but show the same picture."""
    deleted: list[str]
    """The run's files and folders that may have shown or named them."""
    trained_on: int
    validated_on: int


def remove(
    run: RunFolder,
    encoder: TorchEncoder | None,
    groups: Sequence[str],
    paths: Sequence[str | Path],
    dry_run: bool,
    cache_dir: str | Path | None,
) -> Removal:
    """Withdraw images from a run and from the cache. A run whose training has not ended has no `encoder`."""
    run.read_manifest()
    with locked(run.path, wait=True):
        manifest, gallery = run.read_manifest(), _open_gallery(run, encoder)
        if not (groups or paths or manifest.withdrawing):
            raise LookalikeError("Say what to remove, with --group NAME or --case PATH.")
        samples, begun = list(split_samples(run.split, with_withdrawn=True)), manifest.withdrawing or Withdrawal()
        cases = [] if gallery is None else gallery.cases()
        found = find_withdrawal(groups, paths, cases, samples, manifest.skipped, begun)
        warn_of_mixed_groups(found.groups, ((case.group, case.sources) for case in cases))
        is_recorded = bool(found.splits) or _is_mentioned(found, manifest)
        stale = _stale_outputs(run, is_recorded)
        removal = Removal(
            found.paths,
            found.copies,
            [one.relative_to(run.path).as_posix() for one in stale],
            *_use_of(found, run, encoder),
        )
        if dry_run:
            return removal
        if gallery is not None:
            require_hard_links(run.path)
        cache = Cache(cache_dir)

        # Noted first and struck out last. Meanwhile the gallery and the split hide these images from all readers, and
        # a repeated command still knows the names.
        run.update_manifest(withdrawing=found)
        for output in stale:
            atomic.remove(output)
        # The run does not know the groups of the files that it skipped.
        skipped = list(manifest.skipped) if is_recorded else []
        erase(run, encoder, set(found.paths), set(found.digests), cache, skipped)
        # After the gallery, so that nobody can label them again in between.
        LabelLog(run.path).forget(set(found.digests))
        if found.splits:
            drop_stored_mask_names(run)
            write_split(run.split, _without(samples, found))
        if gallery is not None and encoder is not None:
            build_index(gallery, run, encoder)
        manifest = replace(manifest, withdrawing=None)
        run.write_manifest(_after(manifest, found, removal) if is_recorded else manifest)
    return removal


def _open_gallery(run: RunFolder, encoder: TorchEncoder | None) -> Gallery | None:
    if encoder is not None and Gallery.exists(run.gallery):
        return Gallery(run.gallery, encoder.identity, with_withdrawn=True)
    if any(run.gallery.glob("*/data/*")):
        raise LookalikeError(f"{run.gallery} has lost its notes or its model. Restore them, or delete the gallery.")
    return None


def _is_mentioned(found: Withdrawal, manifest: Manifest) -> bool:
    """Only among names, and only as whole words and numbers, so that `1.png` is not found in every count."""
    listings = (one.removeprefix(without_names(one).removesuffix(".")) for one in manifest.warnings)
    skipped = [] if manifest.hide_names else manifest.skipped
    text = "".join(map(_spaced, [*listings, *skipped]))
    return any(_spaced(name) in text for name in [*found.groups, *(Path(path).stem for path in found.paths)])


def _spaced(text: str) -> str:
    return " ".join(["", *re.findall(r"\d+|[^\W\d_]+|\S", text), ""])


def _stale_outputs(run: RunFolder, is_recorded: bool) -> list[Path]:
    """A picture cannot be searched for a patient, so all that may show one goes."""
    # These may hold any images: clusters, an audit, an earlier run, and what killed commands left.
    outputs = [run.clusters, run.audit, run.replaced, *filter(atomic.is_unfinished, run.path.iterdir())]
    if is_recorded:
        # A checkpoint may hold images' embeddings or maps.
        outputs += [
            run.report,
            run.plots,
            run.predictions,
            run.inspection,
            run.inspection_findings,
            run.mask_comparison,
            run.checkpoint,
            run.segmenter_checkpoint,
            run.predictor,
        ]
        # A subgroup may be named after a patient or a day.
        if run.metrics.exists() and "subgroups" in read_json(run.metrics, "metrics"):
            outputs += [run.metrics, run.card]
    return sorted(output for output in outputs if output.exists())


def _use_of(found: Withdrawal, run: RunFolder, encoder: TorchEncoder | None) -> tuple[int, int]:
    """How many of the images the run's weights were trained on, and how many only helped to choose them."""
    if encoder is None:
        return 0, 0
    train, val = (list(found.splits.values()).count(split) for split in ("train", "val"))
    if encoder.description.method == "untrained":
        return train if run.segmenter.exists() or encoder.network.appearance else 0, val
    return (train + val, 0) if read_config(run.config).budget.refit else (train, val)


def _without(cases: Sequence[Case], found: Withdrawal) -> Dataset:
    return Dataset([one for one in cases if str(one.path) not in found.splits])


def _after(manifest: Manifest, found: Withdrawal, removal: Removal) -> Manifest:
    """All names go, since one of a skipped file or in a warning cannot be traced to its patient."""
    warnings = [without_names(warning) for warning in manifest.warnings]
    if count := len(found.splits):
        withdrawn = f"{count:,} images were withdrawn after the training, and are left out of later counts and metrics."
        warnings.append(Message(f"{withdrawn} The weights were trained on {removal.trained_on:,} of them."))
    return replace(manifest, warnings=warnings, skipped={}, withdrawn=manifest.withdrawn + count)


def remove_from_run(
    path: Path, groups: Sequence[str], cases: Sequence[Path], dry_run: bool, cache_dir: Path | None, device: str | None
) -> Removal:
    """As `remove`, for a run that is not loaded and may have no model yet."""
    run = RunFolder(path)
    return remove(
        run, open_encoder(run.path, device) if run.model.exists() else None, groups, cases, dry_run, cache_dir
    )


def relocate(run: RunFolder, folder: Path) -> None:
    run.read_manifest()
    with locked(run.path):
        if being_withdrawn(run.path):
            raise LookalikeError(f"A removal has not ended. Finish it with `lookalike remove {run.path}`.")
        manifest, samples, config = run.read_manifest(), read_split(run.split).cases, read_config(run.config)
        if not samples:
            raise LookalikeError(
                f"{run.path} has no split, or all its images were withdrawn. `lookalike index` finds moved cases."
            )
        move = find_move(samples, absolute(folder))
        moved = [replace(case, path=move.image(case.path, case.digest)) for case in samples]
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
    if missing := [case.path for case in moved if not file_of(case.path).exists()]:
        warn(f"{len(missing):,} images are still missing: {some_of(missing, 3)}. Repeat this with their folder.")


def _moved_settings(data: Table, move: Move, images: list[Path]) -> Table:
    paths = {key: str(move(data[key])) for key in PATH_SETTINGS if key in data}
    table = Path(paths["source"])
    if not table.is_dir() and not all(image.is_relative_to(paths.get("images", table.parent)) for image in images):
        paths["images"] = os.path.commonpath({image.parent for image in images})
    return paths
