"""The true masks of a data set's images."""

from collections.abc import Iterator, Sequence

import numpy as np

from lookalike.console import warn
from lookalike.data.batches import read_pictures
from lookalike.data.dataset import Dataset
from lookalike.data.images.mask_values import UnusableMask
from lookalike.data.images.masks import Masks
from lookalike.data.images.pictures import Picture
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, some_of
from lookalike.segment.frames import Shape, at_size
from lookalike.segment.proxies import TrueMasks


class GroundTruth:
    """The images of a data set that have a usable mask. The others are noted, and never scored."""

    def __init__(self, dataset: Dataset, masks: Masks, views: Views) -> None:
        self.dataset, self._masks, self._views = dataset, masks, views
        self.unusable: dict[str, str] = {}
        self._rows = {case.path: row for row, case in enumerate(dataset.cases)}

    def listed(self, rows: np.ndarray) -> list[int]:
        """Those for which a file was found. It opens none."""
        found = []
        for row in rows.tolist():
            try:
                self._masks.files_of(self.dataset.cases[row].path)
                found.append(row)
            except UnusableMask as error:
                self.unusable[str(self.dataset.cases[row].path)] = str(error)
        return found

    def batches(self, rows: Sequence[int]) -> Iterator[list[tuple[int, Picture]]]:
        for batch in read_pictures(self._views, [self.dataset.cases[row].path for row in rows], self.unusable):
            yield [(self._rows[picture.path], picture) for picture in batch]

    def mask(self, picture: Picture) -> np.ndarray | None:
        try:
            return self._masks.read(picture.path, picture.size)
        except UnusableMask as error:
            self.unusable[str(picture.path)] = str(error)
            return None

    def tell_unusable(self, usable: int, what: str) -> None:
        listing = some_of((f"{path} ({reason})" for path, reason in self.unusable.items()), limit=5)
        if not usable:
            raise LookalikeError(
                f"{self._masks.folder} holds no usable mask of the {what}: {listing}. Check --masks. A mask is named "
                "as its image, or with _mask or _segmentation added, and has its size."
            )
        if self.unusable:
            warn(f"{len(self.unusable):,} {what} have no usable mask, and are left out: {listing}.")


def read_masks(truths: GroundTruth, rows: np.ndarray, size: Shape, split: str, most: int | None = None) -> TrueMasks:
    """A random choice of those that have masks."""
    chosen, masks = [], []
    for batch in truths.batches(sorted(truths.listed(np.random.default_rng(0).permutation(rows))[:most])):
        for row, picture in batch:
            if (mask := truths.mask(picture)) is not None:
                chosen.append(row)
                masks.append(at_size(mask, size) > 0.5)
    truths.tell_unusable(len(chosen), f"{split} images")
    return TrueMasks(chosen, masks)
