"""The images that a segmenter outlines in a case of many images, and where their masks lie in the case's volumes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image

from lookalike.cache.images import ImageCache
from lookalike.data.cases import CaseFiles
from lookalike.data.planes import open_as_seen
from lookalike.data.stacks import Stacks
from lookalike.data.views import Views
from lookalike.io.reader import UnreadableImage
from lookalike.io.volumes import Volume
from lookalike.settings import updated


class Slices:
    """An opened case, reduced to the slices, frames or tiles that are segmented. Sections are never segmented."""

    def __init__(self, files: CaseFiles, views: Views, sequence: str | None, as_files: bool = False) -> None:
        """Open the case, and keep only the volumes of `sequence` if it has several sequences.

        With `as_files`, a DICOM series is segmented in its stored frames, neither turned nor stretched. That suits a
        segmenter that learned from single files.
        """
        self.files, self._views = files, views
        self.case = case = open_as_seen(files, updated(views.settings, sections=0))
        self.numbers = list(range(len(case.parts)))
        """The number that each image has among all images of the case."""
        if sequence and any(volume.sequence for _, volume in case.volumes):
            if not (chosen := [pair for pair in case.volumes if pair[1].sequence == sequence]):
                raise UnreadableImage(files.path, f"it lacks the sequence {sequence}, which the segmenter outlines")
            self.numbers = [start + index for start, volume in chosen for index in range(len(volume))]
            case.parts, case.stacks = (
                [case.parts[n] for n in self.numbers],
                Stacks.of(map(case.stacks.name, self.numbers)),
            )
            case.volumes = [(turn * len(volume), volume) for turn, (_, volume) in enumerate(chosen)]
        volumes = [volume for _, volume in case.volumes]
        is_one_grid = sum(map(len, volumes)) == len(case.parts) and all(v.has_grid_of(volumes[0]) for v in volumes)
        self.volumes: list[Volume] = volumes if is_one_grid else []
        """The time points of the case's volume. It is empty unless all images are slices on one grid."""
        self._in_frames = bool(as_files and self.volumes and volumes[0].as_files is not None)
        if self._in_frames:
            case.parts = [
                replace(case.parts[0], place=frame, read=partial(volume.stored_image, frame))
                for volume in volumes
                for frame in range(volume.shape[2])
            ]
            case.volumes = [(0, volume) for volume in volumes]

    def __len__(self) -> int:
        return len(self.case.parts)

    def images(self) -> Iterator[Image.Image | None]:
        """Yield each reduced image, or None for an image that is blank or damaged."""
        return self.case.reduced(self._views)

    def image(self, index: int) -> Image.Image:
        return self.case.reduced_image(index, self._views)

    def plane(self, voxels: np.ndarray, index: int) -> np.ndarray:
        """Return the view of an array (I, J, K) on the volume that lies like the pixels of the image `index`."""
        volume = self.volumes[0]
        if self._in_frames:
            return voxels[:, :, index % volume.shape[2]].T
        return volume.as_shown(np.moveaxis(voxels, volume.axis, 0)[volume.stored_index(index % len(volume))])

    def mask_size(self, index: int) -> tuple[int, ...]:
        """Return the height and width of an image's mask. Without a volume, the image must have been read."""
        if self.volumes:
            return self.plane(np.broadcast_to(0, self.volumes[0].shape), index).shape
        return self.case.full_sizes[self.case.parts[index]][::-1]


def is_blank(image: Image.Image) -> bool:
    return all(low == high for low, high in image.getextrema())  # type: ignore[misc]


def cached_slices(images: ImageCache, row: int, sequence: str | None) -> dict[int, int]:
    """Return the cache's number of each image of a case that is segmented, by the image's number in the case."""
    if (listing := images.listing(row)) is None:
        return {0: row}
    stacks, start = listing.stacks, int(images.starts[row])
    names = [stacks.name(number) for number in listing.used]
    wanted = sequence if any(name for name, _ in names) else ""
    return {number: start + place for place, number in enumerate(listing.used) if names[place] == (wanted, "")}
