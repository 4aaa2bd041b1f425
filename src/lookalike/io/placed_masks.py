"""Reading the true mask of a volume from NIfTI, NRRD, MetaImage or DICOM SEG, and placing it on the volume's voxels.

A mask is placed by its geometry, so it may be stored along other axes than its volume, or be cropped. A mask that would
need resampling within the slices is refused, since that usually means that its header is wrong.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np

from lookalike.io.masks import UnusableMask
from lookalike.io.reader import UnreadableImage, reading
from lookalike.io.volume_files import read_volumes
from lookalike.io.volumes import LPS_TO_RAS, Volume

_SEGMENTATION_CLASSES = "1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7"
_TOLERANCE = 0.02


class PlacedMask:
    """The labels of a volume's voxels, along the volume's stored axes (I, J, K)."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self.layers: list[tuple[np.ndarray, dict[int, str | int]]] = []
        """Arrays of labels, each with the structure's name or value that each label stands for. Structures share an
        array unless they overlap, which keeps a hundred organs in the memory of one."""

    @property
    def keys(self) -> list[str | int]:
        return list(dict.fromkeys(key for _, keys in self.layers for key in keys.values()))

    def add_file(self, file: Path, name: str) -> None:
        """Add a NIfTI, NRRD or MetaImage file. With a `name`, all that it marks is the structure of that name."""
        try:
            (mask, *others), _ = read_volumes(file)
            if others:
                raise UnusableMask(f"{file.name} has four dimensions. Save each structure as a file of its own")
            labels = np.zeros(mask.shape, np.uint8, order="F")
            for frame in range(mask.shape[2]):
                values = mask.stored_values(frame)
                if values.ndim > 2 or not ((values >= 0) & (values < 2**16) & (np.abs(values % 1 - 0.5) > 0.49)).all():
                    raise UnusableMask(f"{file.name} is not a mask of whole numbers")
                labels = labels.astype(np.uint16, copy=False) if values.max() > 255.5 else labels
                labels[:, :, frame] = np.rint(values)
            if not mask.is_label_map():
                raise UnusableMask(f"{file.name} holds measurements, and not labels")
        except UnreadableImage as error:
            raise UnusableMask(f"{file.name}: {error.reason}") from error
        if not mask.has_grid_of(self._volume):
            labels = self._on_the_volume(labels, mask.affine, file.name)
        if name:
            self._add_structure(labels > 0, name)
        else:
            present = {int(value) for frame in np.moveaxis(labels, 2, 0) for value in np.unique(frame[frame > 0])}
            self.layers.append((labels, {value: value for value in sorted(present)}))

    def add_segmentation(self, file: Path) -> None:
        """Add a DICOM segmentation, whose segments are structures named by their labels."""
        try:
            with reading(file):
                frames, names = self._frames_of_segments(file)
        except UnreadableImage as error:
            raise UnusableMask(f"{file.name}: {error.reason}") from error
        if set(names.values()) & set(self.keys):
            raise UnusableMask("several DICOM segmentations outline the same structure in it")
        for name in dict.fromkeys(names.values()):
            marked = np.zeros(self._volume.shape, bool, order="F")
            for number, frame, packed in frames:
                if names[number] == name:
                    plane = marked[:, :, frame]
                    plane |= np.unpackbits(packed, count=plane.size).reshape(plane.shape).view(bool)
            self._add_structure(marked, name)

    def _frames_of_segments(self, file: Path) -> tuple[list[tuple[int, int, np.ndarray]], dict[int, str]]:
        """Return each marked frame as its segment, the volume's frame and its bits (I, J), and the segments' names."""
        from pydicom import dcmread
        from pydicom.pixels import iter_pixels

        from lookalike.io.dicom.grey import tags_of_frame

        tags, frames, (origins, steps) = dcmread(file), [], _geometry(self._volume, file.name)
        names = {int(item.SegmentNumber): str(item.SegmentLabel) for item in tags.SegmentSequence if item.SegmentNumber}
        least = tags.MaximumFractionalValue / 2 if tags.SegmentationType == "FRACTIONAL" else 0
        for index, pixels in enumerate(iter_pixels(tags)):
            directions = np.reshape(tags_of_frame(tags, index, "PlaneOrientation").ImageOrientationPatient, (2, 3))
            spacing = np.array(tags_of_frame(tags, index, "PixelMeasures").PixelSpacing, float)[::-1]
            own_steps = LPS_TO_RAS[:3, :3] @ (directions.astype(float).T * spacing)
            position = LPS_TO_RAS[:3, :3] @ np.array(
                tags_of_frame(tags, index, "PlanePosition").ImagePositionPatient, float
            )
            # The frame's two steps and its first pixel, in the voxel indices of each of the volume's frames.
            turn, starts = np.linalg.solve(steps, own_steps), np.linalg.solve(steps, (position - origins).T).T
            frame = int(np.abs(starts[:, 2]).argmin())
            if not _are_unit_steps(turn) or turn[2].round().any() or abs(starts[frame, 2]) > 0.25:
                raise _off_the_grid(file.name)
            if tags.SegmentationType == "LABELMAP":
                parts = [(number, pixels == number) for number in names]
            else:
                parts = [(tags_of_frame(tags, index, "SegmentIdentification").ReferencedSegmentNumber, pixels > least)]
            for number, marked in (part for part in parts if part[1].any()):
                voxels = (turn[:2].round() @ np.nonzero(marked.T) + starts[frame, :2, None].round()).astype(int)
                if voxels.min() < 0 or (voxels.max(axis=1) >= self._volume.shape[:2]).any():
                    raise _off_the_grid(file.name)
                plane = np.zeros(self._volume.shape[:2], bool)
                plane[tuple(voxels)] = True
                frames.append((int(number), frame, np.packbits(plane)))
        return frames, names

    def _add_structure(self, marked: np.ndarray, name: str) -> None:
        for labels, keys in self.layers:
            if max(keys, default=0) < 255 and not labels[marked].any():
                break
        else:
            labels, keys = np.zeros(marked.shape, np.uint8, order="F"), {}
            self.layers.append((labels, keys))
        labels[marked] = label = max(keys, default=0) + 1
        keys[label] = name

    def _on_the_volume(self, labels: np.ndarray, affine: np.ndarray | None, file_name: str) -> np.ndarray:
        """Return, for each voxel of the volume, the label of the mask's voxel at the same place."""
        shape = self._volume.shape
        if affine is None or self._volume.affine is None or not self._volume.is_spatial:
            if labels.shape != shape:
                raise _off_the_grid(file_name)
            return labels
        (origins, steps), inverse = _geometry(self._volume, file_name), np.linalg.inv(affine)
        turn, starts = inverse[:3, :3] @ steps[:, :2], origins @ inverse[:3, :3].T + inverse[:3, 3]
        if not _are_unit_steps(turn):
            raise _off_the_grid(file_name)
        if self._volume.origins is not None and sorted(labels.shape) == sorted(shape):
            starts = _slice_for_slice(starts, across=int(np.abs(turn).sum(axis=1).argmin()))
        turn, starts = turn.round().astype(int), starts.round().astype(int)
        offsets = np.tensordot(turn, np.indices(shape[:2]), 1)
        placed, limits = np.zeros(shape, labels.dtype, order="F"), np.reshape(labels.shape, (3, 1, 1))
        for frame, start in enumerate(starts):
            inside = (((voxels := offsets + start[:, None, None]) >= 0) & (voxels < limits)).all(axis=0)
            placed[:, :, frame][inside] = labels[tuple(voxels[:, inside])]

        # Nothing that is marked may be lost, and a mask of the volume's size must cover the volume.
        corners = np.array(
            [start + turn @ corner for start in starts for corner in product(*((0, n - 1) for n in shape[:2]))]
        )
        low, high = corners.min(axis=0), corners.max(axis=0) + 1
        kept = labels[tuple(slice(max(0, a), max(0, b)) for a, b in zip(low, high, strict=True))]
        is_aligned = not low.any() and tuple(high) == labels.shape
        is_shifted = sorted(labels.shape) == sorted(shape) and not is_aligned
        if is_shifted or np.count_nonzero(kept) < np.count_nonzero(labels):
            raise _off_the_grid(file_name)
        return placed


def segmentations_by_series(files: Iterable[Path]) -> dict[str, list[Path]]:
    """Return the DICOM segmentations among the files, under the UID of each series that they outline."""
    from pydicom import dcmread

    found = defaultdict(list)
    for file in files:
        with suppress(UnreadableImage), reading(file):
            tags = dcmread(file, specific_tags=["SOPClassUID", "ReferencedSeriesSequence"], stop_before_pixels=True)
            for series in tags.ReferencedSeriesSequence if tags.get("SOPClassUID") in _SEGMENTATION_CLASSES else ():
                found[str(series.SeriesInstanceUID)].append(file)
    return dict(found)


def _geometry(volume: Volume, file_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the position of each frame's first voxel (K, 3), and the steps along I, J and K as columns (3, 3)."""
    if volume.affine is None:
        raise UnusableMask(f"{file_name} cannot be placed, since the volume states no geometry")
    even = volume.affine[:3, 3] + np.outer(range(volume.shape[2]), volume.affine[:3, 2])
    return even if volume.origins is None else volume.origins, volume.affine[:3, :3]


def _slice_for_slice(starts: np.ndarray, across: int) -> np.ndarray:
    """Return the mask's indices (K, 3) at which a series' frames start, if the mask has one plane for each frame.

    Viewers save the mask of a tilted or unevenly spaced series on a plain grid that starts at one end of the series.
    """
    last = len(starts) - 1
    for frame, plane in product((0, last), repeat=2):
        if abs(starts[frame, across] - plane) < _TOLERANCE:
            steps = (np.arange(last + 1) - frame) * (1 if frame == plane else -1)
            return starts[frame] + np.outer(steps, np.eye(3)[across])
    return starts


def _are_unit_steps(steps: np.ndarray) -> bool:
    """Return whether each column of `steps` (3, 2) moves by exactly one voxel along one axis."""
    return bool(
        np.abs(steps - steps.round()).max() < _TOLERANCE / 10 and (np.abs(steps.round()).sum(axis=0) == 1).all()
    )


def _off_the_grid(file_name: str) -> UnusableMask:
    return UnusableMask(f"{file_name} does not lie on the voxels of its volume. Save it with the volume's geometry")
