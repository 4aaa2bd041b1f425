"""The masks that a search uses as regions, in its queries and in the gallery."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from lookalike.api.queries import GalleryFiles
from lookalike.config.options import AnyPath
from lookalike.console import warn
from lookalike.errors import LookalikeError
from lookalike.explain import raw_attributions
from lookalike.gallery.search import MaskOf, Searcher, SearchOptions
from lookalike.gallery.store import GalleryCase
from lookalike.io.mask_folders import NO_MASK, Masks, read_image_mask
from lookalike.io.masks import UnusableMask
from lookalike.io.pictures import Picture, picture_of
from lookalike.segment.accepted import RunMasks

AUTO = "auto"
"""In place of a path, this stands for the mask that was accepted on the page, or else the segmenter's."""


class MaskedGallery:
    """Embeds what lies under the masks of a gallery's cases, each case once. It is the search's `GalleryMasks`."""

    def __init__(self, searcher: Searcher, mask_of: MaskOf) -> None:
        self._encoder, self._mask_of = searcher.encoder, mask_of
        self._files = GalleryFiles(searcher.gallery, searcher.encoder.views.settings)
        self._known: dict[str, np.ndarray | None] = {}

    def mask_of(self, picture: Picture) -> np.ndarray | None:
        return self._mask_of(picture)

    def vectors(self, cases: Sequence[GalleryCase]) -> dict[str, np.ndarray]:
        new, size = [case for case in cases if case.id not in self._known], self._encoder.backend.batch_size
        for start in range(0, len(new), size):
            batch = new[start : start + size]
            self._known |= dict.fromkeys(case.id for case in batch) | self._embedded(batch)
        return {case.id: vector for case in cases if (vector := self._known[case.id]) is not None}

    def _embedded(self, cases: Sequence[GalleryCase]) -> dict[str, np.ndarray]:
        pictures = {case.id: picture for case in cases if (picture := self._picture(case))}
        masks = {key: mask for key in pictures if (mask := self._mask_of(pictures[key])) is not None and mask.any()}
        wholes = raw_attributions(self._encoder, [pictures[key].reduced for key in masks]) if masks else []
        masked = {key: whole.within_mask(masks[key]) for key, whole in zip(masks, wholes, strict=True)}
        return {key: part.weighted(self._encoder.subspaces.weights).vector for key, part in masked.items() if part}

    def _picture(self, case: GalleryCase) -> Picture | None:
        """Read a case's image or its preview. Return None for a case of many images, or if there are no pixels."""
        if not case.images:
            with suppress(LookalikeError):
                source = self._files.source(case, for_regions=True)[0]
                return replace(picture_of(source, Path(case.path), self._encoder.views), digest=case.digest)
        return None


def masks_of_run(masks: RunMasks) -> MaskOf:
    """Return the function that gives a picture's accepted or predicted mask, with all its structures."""
    masks.require_any()

    def mask_of(picture: Picture) -> np.ndarray:
        found = masks.best(picture.digest, 0, lambda _: picture.reduced, picture.reduced.size[::-1])[0]
        return np.asarray(found.any(axis=0))

    return mask_of


def with_masks(
    searcher: Searcher,
    masks: RunMasks,
    of_queries: AnyPath | None,
    of_gallery: AnyPath | None,
    options: SearchOptions,
    queries: Sequence[Path],
) -> SearchOptions:
    """Return the options with the masks that the user named, for the queries with these paths."""
    return replace(
        options,
        mask=None if of_queries is None else _query_masks(of_queries, queries, masks),
        gallery_masks=None if of_gallery is None else _gallery_masks(of_gallery, searcher, masks),
    )


def _query_masks(source: AnyPath, queries: Sequence[Path], masks: RunMasks) -> MaskOf:
    """Return the function that gives each query's mask, from `AUTO`, a folder of masks, or one query's mask file."""
    if source == AUTO:
        return masks_of_run(masks)
    if not (path := Path(source).expanduser()).exists():
        raise LookalikeError(f"{path} does not exist. Give --mask a mask's file, a folder of masks, or {AUTO}.")
    folder = Masks(path, queries, flag="--mask") if path.is_dir() else None
    if not folder and len(queries) > 1:
        raise LookalikeError(f"One mask cannot fit {len(queries):,} queries. Give --mask a folder of masks, or {AUTO}.")

    def mask_of(picture: Picture) -> np.ndarray:
        try:
            return (folder.read(picture.path, picture.size) if folder else read_image_mask(path, picture.size)).union()
        except UnusableMask as error:
            raise LookalikeError(f"{picture.path.name} has no usable mask ({error}). Check --mask.") from error

    return mask_of


def _gallery_masks(source: AnyPath, searcher: Searcher, masks: RunMasks) -> MaskedGallery:
    """Return the gallery under its masks, which come from `AUTO` or from a folder."""
    images = [Path(case.path) for case in searcher.gallery.each_case() if not case.images]
    if not images:
        raise LookalikeError("--gallery-masks applies to cases of one image, and this gallery has none.")
    if source == AUTO:
        return MaskedGallery(searcher, masks_of_run(masks))
    folder = Masks(Path(source).expanduser(), images, flag="--gallery-masks")
    if not any(map(folder.has_mask, images)):
        raise LookalikeError(f"{source} holds no mask of the gallery's images. Check --gallery-masks.")

    def mask_of(picture: Picture) -> np.ndarray | None:
        try:
            return folder.read(picture.path, picture.size).union()
        except UnusableMask as error:
            if str(error) != NO_MASK:
                warn(f"{picture.path.name} has no usable mask ({error}), so its whole image is compared.")
            return None

    return MaskedGallery(searcher, mask_of)
