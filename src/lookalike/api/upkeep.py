"""The commands that keep a run up to date when images are withdrawn or moved: `remove` and `relocate`."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lookalike.api.deferred import deferred_encoder
from lookalike.config.settings import read_config, write_config
from lookalike.console import note, warn
from lookalike.data.dataset import Case, Dataset
from lookalike.data.patients import warn_of_mixed_groups
from lookalike.data.settings import PATH_SETTINGS
from lookalike.data.split_file import Move, find_move, iter_split_cases, paths_being_removed, read_split, write_split
from lookalike.errors import LookalikeError, Message, counted, some_of, without_names
from lookalike.gallery.hard_links import require_hard_links
from lookalike.gallery.removal import erase, find_withdrawal
from lookalike.gallery.store import Gallery
from lookalike.gallery.updating import move_cases
from lookalike.gallery.upkeep import build_index
from lookalike.inference.encoder import Encoder
from lookalike.io.archives import file_of
from lookalike.io.files import absolute
from lookalike.prediction.regressor import predictor_class
from lookalike.settings import Table, updated
from lookalike.storage import atomic
from lookalike.storage.cache import Cache
from lookalike.storage.label_log import LabelLog
from lookalike.storage.manifest import Manifest, Withdrawal
from lookalike.storage.mask_log import forget_masks
from lookalike.storage.run_folder import RunFolder, drop_stored_mask_names, locked
from lookalike.storage.shared_cases import forget_shared, move_shared
from lookalike.storage.versions import read_json


@dataclass(frozen=True)
class Removal:
    """What `remove` has erased or, in a dry run, would erase."""

    removed: list[str]
    """The paths of the removed images."""
    copies: list[str]
    """The paths of the removed images that the user did not name, but that are duplicates of a named image."""
    deleted: list[str]
    """The run's files and folders that were deleted because they may have shown or named a removed image."""
    trained_on: int
    """How many of the removed images the model's weights were trained on."""
    validated_on: int
    """How many of the removed images were used only to validate the model."""
    shared_as: list[str]
    """The numbers that the removed images have in shared copies of the run, from which they are not erased."""


def remove(
    run: RunFolder,
    encoder: Encoder | None,
    groups: Sequence[str],
    paths: Sequence[str | Path],
    dry_run: bool,
    cache_dir: str | Path | None,
) -> Removal:
    """Erase groups and images from a run and from the cache. `encoder` is None if the run has no model yet."""
    run.read_manifest()  # A folder that is no run is refused before it gets a lock file.
    with locked(run.path, wait=True):
        manifest, gallery = run.read_manifest(), _open_gallery(run, encoder)
        if not (groups or paths or manifest.withdrawing):
            raise LookalikeError("Say what to remove, with --group NAME or --case PATH.")
        split_cases = list(iter_split_cases(run.split, with_withdrawn=True))
        unfinished = manifest.withdrawing or Withdrawal()
        gallery_cases = [] if gallery is None else gallery.cases()
        withdrawal = find_withdrawal(run, groups, paths, gallery_cases, split_cases, manifest.skipped, unfinished)
        warn_of_mixed_groups(withdrawal.groups, ((case.group, case.sources) for case in gallery_cases))
        is_recorded = bool(withdrawal.splits) or _is_mentioned(withdrawal, manifest)
        stale = _stale_outputs(run, is_recorded)
        removal = Removal(
            withdrawal.paths,
            withdrawal.copies,
            [output.relative_to(run.path).as_posix() for output in stale],
            *_count_uses(withdrawal, run, encoder),
            withdrawal.shared_as,
        )
        if dry_run:
            return removal
        if gallery is not None:
            require_hard_links(run.path)
        cache = Cache(cache_dir)

        # The withdrawal is recorded in the manifest first and cleared last. In between, the gallery and the split hide
        # these images from every reader, and a command that is repeated after an interruption still knows their names.
        run.update_manifest(withdrawing=withdrawal)
        if encoder is not None and run.predictor in stale:
            _warn_of_lost_thresholds(run, encoder)
        for output in stale:
            atomic.remove(output)
        # The run does not know the groups of the files that it skipped, so they are all erased from the cache.
        skipped = list(manifest.skipped) if is_recorded else []
        erase(run, encoder, set(withdrawal.paths), set(withdrawal.digests), cache, skipped)
        # The labels are erased after the gallery's cases, so that nobody can label those cases again in between.
        LabelLog(run.path).forget(set(withdrawal.digests))
        forget_masks(run, set(withdrawal.digests))
        if withdrawal.splits:
            drop_stored_mask_names(run)
            write_split(run.split, _without_withdrawn(split_cases, withdrawal))
        if gallery is not None and encoder is not None:
            build_index(gallery, run, encoder)
        forget_shared(run, set(removal.shared_as))
        manifest = replace(manifest, withdrawing=None)
        run.write_manifest(_manifest_after_removal(manifest, withdrawal, removal) if is_recorded else manifest)
    return removal


def _open_gallery(run: RunFolder, encoder: Encoder | None) -> Gallery | None:
    if encoder is not None and Gallery.exists(run.gallery):
        return Gallery(run.gallery, encoder.identity, with_withdrawn=True)
    if any(run.gallery.glob("*/data/*")):
        raise LookalikeError(
            f"{run.gallery} has lost its description file or its model, so nothing can be erased from it. Restore "
            "them, or delete the gallery."
        )
    return None


def _is_mentioned(withdrawal: Withdrawal, manifest: Manifest) -> bool:
    """Return whether the manifest's warnings or skipped files name one of the withdrawn groups or images.

    Only the lists of names are searched, and only for whole words and numbers. Otherwise `1.png` would match every
    count that has a 1 in it.
    """
    listings = (warning.removeprefix(without_names(warning).removesuffix(".")) for warning in manifest.warnings)
    skipped = [] if manifest.hide_names else manifest.skipped
    text = "".join(map(_as_spaced_tokens, [*listings, *skipped]))
    return any(
        _as_spaced_tokens(name) in text
        for name in [*withdrawal.groups, *(Path(path).stem for path in withdrawal.paths)]
    )


def _as_spaced_tokens(text: str) -> str:
    """Put a space around each number, word and symbol, so that a substring search matches only whole tokens."""
    return " ".join(["", *re.findall(r"\d+|[^\W\d_]+|\S", text), ""])


def _stale_outputs(run: RunFolder, is_recorded: bool) -> list[Path]:
    """Return the run's files and folders that may show a withdrawn image, and must therefore be deleted.

    A plot cannot be searched for a patient, so every output that could show one is included. `is_recorded` says whether
    the run's split or manifest mentions the images.
    """
    # Clusters, an audit, a replaced run and the leftovers of interrupted commands may hold any image.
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
            run.learner_checkpoints,
            run.segmenter_checkpoint,
            run.predictor,
        ]
        # A subgroup may be named after a patient or a day, and the operating point goes with the predictor.
        if run.metrics.exists() and {"subgroups", "operating_point"} & set(read_json(run.metrics, "metrics")):
            outputs += [run.metrics, run.card]
    return sorted(output for output in outputs if output.exists())


def _warn_of_lost_thresholds(run: RunFolder, encoder: Encoder) -> None:
    """Warn if the predictor that is about to be deleted holds choices that fitting it again will not restore."""
    with suppress(LookalikeError):  # A damaged predictor must not stop a removal.
        predictor = predictor_class(encoder.description.label_kind).read(run.predictor, encoder.identity or None)
        if predictor and predictor.is_recalibrated:
            warn(
                "The recalibration is deleted with the predictor. Repeat `lookalike recalibrate` without these images."
            )
        elif predictor and (point := predictor.operating_point):
            warn(
                "The operating point is deleted with the predictor, since it may rest on these images. Choose it again "
                f"with `lookalike evaluate RUN --positive ... --{point.rate} {point.level:g}`."
            )


def _count_uses(withdrawal: Withdrawal, run: RunFolder, encoder: Encoder | None) -> tuple[int, int]:
    """Return how many of the withdrawn images the model was trained on, and how many it was only validated on."""
    if encoder is None:
        return 0, 0
    train, val = (list(withdrawal.splits.values()).count(split) for split in ("train", "val"))
    if encoder.description.method == "untrained":
        return train if run.segmenter.exists() or encoder.subspaces.has_appearance else 0, val
    return (train + val, 0) if read_config(run.config).budget.refit else (train, val)


def _without_withdrawn(cases: Sequence[Case], withdrawal: Withdrawal) -> Dataset:
    return Dataset([case for case in cases if str(case.path) not in withdrawal.splits])


def _manifest_after_removal(manifest: Manifest, withdrawal: Withdrawal, removal: Removal) -> Manifest:
    """Return the manifest with a warning about the removal, and without any names.

    Every name is dropped, since the name of a skipped file or a name in a warning cannot be traced to its patient.
    """
    warnings = [without_names(warning) for warning in manifest.warnings]
    if count := len(withdrawal.splits):
        withdrawn = f"Later counts and metrics leave out {counted(count, 'image')} withdrawn after the training."
        warnings.append(Message(f"{withdrawn} The weights were trained on {removal.trained_on:,} of them."))
    return replace(manifest, warnings=warnings, skipped={}, withdrawn=manifest.withdrawn + count)


def remove_from_run(
    path: Path, groups: Sequence[str], cases: Sequence[Path], dry_run: bool, cache_dir: Path | None, device: str | None
) -> Removal:
    """Open the run at `path`, which may have no model yet, and call `remove` on it."""
    run = RunFolder(path)
    return remove(
        run, deferred_encoder(run, device or "cpu") if run.model.exists() else None, groups, cases, dry_run, cache_dir
    )


def relocate(run: RunFolder, folder: Path) -> None:
    """Update the image paths that a run and its gallery store, after the images have been moved to `folder`."""
    run.read_manifest()  # A folder that is no run is refused before it gets a lock file.
    with locked(run.path):
        if paths_being_removed(run.path):
            raise LookalikeError(f"An earlier removal was interrupted. Finish it with `lookalike remove {run.path}`.")
        manifest, split_cases, config = run.read_manifest(), read_split(run.split).cases, read_config(run.config)
        if not split_cases:
            raise LookalikeError(
                f"{run.path} has no split, or all its images were withdrawn. To update the paths in its gallery, run "
                "`lookalike index` on the new folder."
            )
        move = find_move(split_cases, absolute(folder))
        moved = [replace(case, path=move.image(case.path, case.digest)) for case in split_cases]
        paths = _moved_settings(
            config.table()["data"], move, [case.path for case in moved if file_of(case.path).exists()]
        )
        write_config(run.config, updated(config, data=updated(config.data, **paths)))
        manifest.asked.get("data", {}).update(paths)  # A run that hides names has paths only in its config.
        run.write_manifest(
            replace(manifest, skipped={str(move(name)): reason for name, reason in manifest.skipped.items()})
        )
        moved_in_gallery = 0
        if Gallery.exists(run.gallery):
            encoder = deferred_encoder(run)
            moved_in_gallery = move_cases(gallery := Gallery(run.gallery, encoder.identity), move)
            build_index(gallery, run, encoder)
        move_shared(run, move.image)
        # The split is written last, so that repeating an interrupted command finishes the work.
        write_split(run.split, Dataset(moved))
    count = sum(old != new for old, new in zip(split_cases, moved, strict=True))
    note(
        f"{count:,} of the run's images and {moved_in_gallery:,} of its gallery's cases have moved from {move.old} to "
        f"{move.new}."
    )
    if missing := [case.path for case in moved if not file_of(case.path).exists()]:
        warn(
            f"{counted(len(missing), 'image is', 'images are')} still missing: {some_of(missing, 3)}. Repeat the "
            "command with the folder that holds them."
        )


def _moved_settings(data: Table, move: Move, images: list[Path]) -> Table:
    """Return the data settings that hold paths, updated for the move.

    If a table's images no longer lie in their expected folder, `images` is set to the folder that now holds them.
    """
    paths = {key: str(move(data[key])) for key in PATH_SETTINGS if key in data}
    table = Path(paths["source"])
    if not table.is_dir() and not all(image.is_relative_to(paths.get("images", table.parent)) for image in images):
        paths["images"] = os.path.commonpath({image.parent for image in images})
    return paths
