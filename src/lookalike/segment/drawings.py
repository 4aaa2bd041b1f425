"""The drawn masks that a segmenter learns from: which cases may give one, and which are held out for validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lookalike.cache.images import ImageCache
from lookalike.config.segmenter import SegmentSettings
from lookalike.console import note, warn
from lookalike.data.dataset import Case, Dataset
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, counted, some_of
from lookalike.io.archives import file_of
from lookalike.io.structures import Structure, parse_structures, structures_listed_beside
from lookalike.segment.accepted import AcceptedMask
from lookalike.segment.truths import GroundTruth, TrueMasks, read_masks
from lookalike.storage.run_folder import RunFolder

_FLAG = "--learn-from"
# From this many groups with a mask on, some are held out. With fewer, every mask is needed for learning.
_GROUPS_FOR_VALIDATION, _VOLUMES_FOR_VALIDATION, _VALIDATION_SHARE, _MOST_HELD_OUT = 50, 20, 0.15, 200
_MOST_UNDRAWN_FROM_THE_GALLERY = 2000
_EMPTY_MASKS_OF_A_BACKGROUND_CLASS = 3


@dataclass(frozen=True)
class Drawings:
    """Where the drawn masks are."""

    folder: Path | None
    accepted: Mapping[str, Mapping[int, AcceptedMask]] = field(default_factory=dict)
    """The masks that were accepted on the web page, as `GroundTruth` takes them."""
    structures: tuple[Structure, ...] = ()
    """The structures that the latest of those masks outlines."""


@dataclass(frozen=True)
class DrawnMasks:
    truths: GroundTruth
    learned: TrueMasks
    held_out: TrueMasks
    undrawn: np.ndarray
    """The rows of the cases that have no mask, and that the segmenter may learn from through proxy masks."""
    background_class: str | None
    """The class whose drawn masks are all empty, if there is exactly one such class."""


def add_gallery_cases(run: RunFolder, dataset: Dataset, model: str, drawings: Drawings, views: Views) -> bool:
    """Append the gallery's cases that lie in no split, such as those without a label. Return whether there were any.

    A case is left out if it shares its picture or its group with a validation or test case.
    """
    from lookalike.gallery.store import Gallery

    if not Gallery.exists(run.gallery):
        return False
    known = {key for case in dataset.cases for key in (str(case.path), case.digest)}
    held_out = {case.group for case in dataset.cases if case.split in ("val", "test")} - {""}
    others = Dataset(
        [
            Case(Path(case.path), case.label, case.group, digest=case.digest, images=case.images)
            for case in Gallery(run.gallery, model).each_case()
            if known.isdisjoint((case.path, case.digest)) and case.group not in held_out
            if bool(case.images) == dataset.has_cases and file_of(Path(case.path)).exists()
        ]
    )
    rows = np.random.default_rng(0).permutation(len(others))
    if len(rows) > _MOST_UNDRAWN_FROM_THE_GALLERY:
        drawn = GroundTruth(others, drawings.folder, views, None, flag=_FLAG, accepted=drawings.accepted).listed(rows)
        rows = np.union1d(rows[:_MOST_UNDRAWN_FROM_THE_GALLERY], drawn).astype(int)
    dataset.cases += sorted((others.cases[row] for row in rows), key=lambda case: case.path)
    return bool(len(rows))


def read_drawings(
    drawings: Drawings, dataset: Dataset, images: ImageCache, settings: SegmentSettings, holds_out: bool
) -> DrawnMasks:
    """Read the drawn masks, apart from those of test images.

    With `holds_out`, validation images may give masks too, and some of the masks are held out if there are many.
    Without it the validation split is left alone, since its masks come from --masks.
    """
    assert settings.image_size
    listed = structures_listed_beside(drawings.folder) if drawings.folder else []
    structures = parse_structures(settings.structures) or listed or list(drawings.structures) or None
    truths = GroundTruth(
        dataset,
        drawings.folder,
        images.views,
        structures,
        sequence=settings.sequence,
        flag=_FLAG,
        accepted=drawings.accepted,
    )
    splits, digests = (np.array([getattr(case, name) for case in dataset.cases]) for name in ("split", "digest"))
    is_test = np.isin(digests, digests[splits == "test"])
    if count := len(truths.again().listed(np.flatnonzero(is_test))):
        note(f"Leaving out {counted(count, 'mask')} of test images, which are never learned from.")
    if count := len(drawings.accepted.keys() - set(digests.tolist())):
        warn(
            f"Leaving out the accepted masks of {counted(count, 'case')}. Their files are missing or have changed, or "
            "share a group with a validation or test image."
        )
    allowed = np.flatnonzero(~is_test & ((splits != "val") | holds_out))
    masks = read_masks(truths, truths.listed(allowed), images, settings.image_size)
    truths.tell_unusable(len(masks), "images outside the test split", expects_all=False)
    _check_contents(masks, truths, dataset.labels(), settings.background_class)

    groups, cases = dataset.groups(), np.array(masks.cases)
    held = _groups_to_hold_out(groups[cases], splits[cases] == "val", images.has_cases) if holds_out else cases[:0]
    is_held = np.isin(groups, held)
    learned, undrawn = masks.of_cases(cases[~is_held[cases]]), ~is_test & ~is_held & (splits != "val")
    undrawn[cases] = False
    names = [structure.name for structure in truths.structures or ()]
    if count := sum(dataset.cases[row].digest in drawings.accepted for row in masks.cases):
        note(f"Using the masks that were accepted on the page for {counted(count, 'case')}.")
    note(
        f"Learning from {counted(len(learned.cases), 'drawn mask')}{f' of {some_of(names)}' * bool(names)}."
        + f" {counted(int(is_held[cases].sum()), 'more is', 'more are')} held out for validation." * bool(len(held))
    )
    background = None if settings.background_class else _class_without_objects(masks, dataset.labels())
    return DrawnMasks(truths, learned, masks.of_cases(cases[is_held[cases]]), np.flatnonzero(undrawn), background)


def _check_contents(masks: TrueMasks, truths: GroundTruth, labels: np.ndarray, background: str | None) -> None:
    present = masks.present
    if not present.any():
        raise LookalikeError(
            f"No drawn mask outside the test split shows an object. Check {_FLAG} and --structures."
            + " To train without the masks that were accepted on the page, pass --no-accepted." * bool(truths.accepted)
        )
    if absent := [
        s.name
        for s, is_shown in zip(truths.structures or (), np.ravel(present.any(axis=0)), strict=False)
        if not is_shown
    ]:
        warn(f"No drawn mask shows {some_of(absent)}, so the segmenter cannot learn to find that.")
    if count := len(set(np.array(masks.rows)[present.any(axis=1) & (labels[masks.rows] == background)].tolist())):
        text = f"The background class {background} has {counted(count, 'mask')} with an object."
        if not present[labels[masks.rows] != background].any():
            raise LookalikeError(f"{text} No other class has any. Check --background-class.")
        warn(f"{text} The masks are trusted over the labels.")


def _groups_to_hold_out(groups: np.ndarray, is_validation: np.ndarray, has_cases: bool) -> np.ndarray:
    """Return the groups whose masks are held out, given the group of each mask. Validation images come first."""
    distinct = np.random.default_rng(0).permutation(np.unique(groups))
    if len(distinct) < (_VOLUMES_FOR_VALIDATION if has_cases else _GROUPS_FOR_VALIDATION):
        return distinct[:0]
    ordered = distinct[np.argsort(np.isin(distinct, groups[~is_validation]), kind="stable")]
    return ordered[: min(_MOST_HELD_OUT, round(_VALIDATION_SHARE * len(distinct)))]


def _class_without_objects(masks: TrueMasks, labels: np.ndarray) -> str | None:
    """Return the class that the drawn masks show to have no object, and note any classes that have no mask."""
    with_object = {labels[row] for row in masks.with_object().rows}
    drawn = labels[masks.cases].tolist()
    empty = [
        name for name in set(drawn) - with_object - {""} if drawn.count(name) >= _EMPTY_MASKS_OF_A_BACKGROUND_CLASS
    ]
    if len(empty) == 1:
        note(f"All drawn masks of the class {empty[0]} are empty, so it serves as the background class.")
        return empty[0]
    if 0 < len(others := sorted(set(labels.tolist()) - with_object - {""})) <= 3:
        note(
            f"No drawn mask shows an object in {some_of(others)}. If a class has none, name it with --background-class."
        )
    return None
