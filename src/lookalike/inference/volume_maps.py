"""Joining the maps of a volume's images, in all planes and sequences, into one 3-D map with the same sum."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lookalike.data.planes import SeenCase
from lookalike.data.views import Box
from lookalike.io.planes import as_images, from_images, in_patient_order
from lookalike.io.volumes import PLANES, UP_AND_LEFT, Volume

# The peak is sought in every slice, at up to this many places along each side of the slice.
_PLACES_IN_A_SLICE = 64
# A region stands out if the strongest 2% of the volume hold a fifth of all positive contributions.
_STRONGEST_SHARE, _SHARE_THAT_STANDS_OUT = 0.02, 0.2
_SAMPLES_IN_A_CELL = 4


@dataclass(frozen=True)
class _Term:
    """What the images of one plane add to the map, as a coarse grid and a way to spread it over the voxels."""

    cells: np.ndarray
    """The contribution of each grid cell of each image, in patient order."""
    spreads: list[np.ndarray | None]
    """For each of the patient's axes, the share (voxels, cells) of each cell that each voxel gets.

    It is None where each cell is one voxel.
    """

    def at(self, places: list[np.ndarray]) -> np.ndarray:
        values = self.cells
        # The axes that shrink most come first, so that no intermediate array is large.
        for axis in np.argsort([len(chosen) / cells for chosen, cells in zip(places, values.shape, strict=True)]):
            if (spread := self.spreads[axis]) is None:
                values = values.take(places[axis], axis)
            else:
                values = np.moveaxis(np.tensordot(spread[places[axis]], values, (1, axis)), 0, axis)
        return values


def common_volume(case: SeenCase) -> Volume | None:
    """Return the case's first volume if all of its images cut volumes on that grid, and otherwise None."""
    if not case.planes or sum(len(plane.numbers) for plane in case.planes) != len(case.parts):
        return None
    volume = case.planes[0].volume
    return volume if all(plane.volume.has_grid_of(volume) for plane in case.planes) else None


class VolumeMap:
    """What each voxel adds to a similarity or to log-odds. Values are computed on demand, in bounded memory."""

    def __init__(self, case: SeenCase, terms: list[_Term], shares: np.ndarray) -> None:
        self.case, self.volume, self._terms, self._shares = case, case.planes[0].volume, terms, shares
        self._shape = in_patient_order(self.volume, self.volume.shape).tolist()

    @classmethod
    def of(cls, case: SeenCase, maps: np.ndarray, shares: np.ndarray, box: Box) -> "VolumeMap | None":
        """Make the map of a case from its images' `maps` (P, h, w), which cover `box`, and their `shares` (P,).

        The part of an image's share that belongs to none of its regions is spread evenly over the image. Return None
        unless the case consists of volumes on one grid.
        """
        if (volume := common_volume(case)) is None:
            return None
        maps = maps + ((shares - maps.sum(axis=(1, 2))) / maps[0].size)[:, None, None]
        cells_by_plane: dict[str, Any] = {}
        for plane in case.planes:
            cells_by_plane[plane.plane] = cells_by_plane.get(plane.plane, 0) + maps[plane.numbers].astype(np.float64)
        terms, shape = [], in_patient_order(volume, volume.shape).tolist()
        for name, images in cells_by_plane.items():
            cells, (up, left) = from_images(images, name), UP_AND_LEFT[PLANES.index(name)]
            # The box is centred, so one margin describes each axis.
            margins = {up: box[1], left: box[0]}
            terms.append(
                _Term(cells, [_spread(cells.shape[axis], shape[axis], margins.get(axis, 0)) for axis in range(3)])
            )
        return cls(case, terms, shares)

    def at(self, places: list[np.ndarray]) -> np.ndarray:
        """Return the values in patient order, on the grid that the voxel indices along the three axes span."""
        return np.sum([term.at(places) for term in self._terms], axis=0)

    def through_peak(self, plane: str) -> np.ndarray:
        """Return the values (H, W) of the image in this plane that holds the peak, as radiologists view it."""
        places = list(map(np.arange, self._shape))
        places[PLANES.index(plane)] = np.array([self.peak[PLANES.index(plane)]])
        return as_images(self.at(places), plane)[0]

    def frame(self, number: int) -> np.ndarray:
        """Return the values (I, J) for one of the volume's stored frames."""
        axes, directions = self.volume.orientation.astype(int).T
        along = [
            np.arange(length)[::direction] for length, direction in zip(self.volume.shape, directions, strict=True)
        ]
        along[2] = along[2][[number]]
        return self.at([along[stored_axis] for stored_axis in axes.argsort()]).transpose(axes)[:, :, 0]

    @property
    def peak(self) -> list[int]:
        """The voxel that contributes most, as its indices in patient order."""
        places, values = self._survey
        return [
            int(along[index])
            for along, index in zip(places, np.unravel_index(values.argmax(), values.shape), strict=True)
        ]

    @property
    def peak_slice(self) -> int:
        """The index of the volume's slice that holds the peak."""
        return self.peak[PLANES.index(self.volume.plane)]

    @property
    def peak_number(self) -> int:
        """The number in the case of the slice through the peak, in the sequence or time point that adds most there."""
        numbers = [start + self.peak_slice for start, _ in self.case.volumes]
        return numbers[int(self._shares[numbers].argmax())]

    @property
    def by_slice(self) -> np.ndarray:
        """The sum of the map in each of the volume's slices."""
        axis, total = PLANES.index(self.volume.plane), np.zeros(len(self.volume))
        for term in self._terms:
            sums = np.moveaxis(term.cells, axis, 0).sum(axis=(1, 2))
            total += sums if (spread := term.spreads[axis]) is None else spread @ sums
        return total

    @property
    def concentration(self) -> float:
        """The share of all positive contributions that the strongest 2% of the volume hold.

        If the negative contributions weigh more, it is a share of those, so that a faint spot in them counts little.
        """
        values = self._survey[1]
        positive, against = np.sort(values.clip(0), axis=None), -values.clip(None, 0).sum()
        strongest = positive[-max(1, round(_STRONGEST_SHARE * len(positive))) :].sum()
        return float(strongest / max(positive.sum(), against, 1e-30))

    @property
    def stands_out(self) -> bool:
        return self.concentration >= _SHARE_THAT_STANDS_OUT

    def described_peak(self) -> dict[str, Any]:
        """Return the peak with the keys of `Explanation.peak_a`."""
        volume, (axes, directions) = self.volume, self.volume.orientation.astype(int).T
        indices = np.array(self.peak)[axes]
        voxel = np.where(directions > 0, indices, np.array(volume.shape) - 1 - indices)
        position = None
        if volume.affine is not None:
            origin = volume.affine[:3] @ [0, 0, voxel[2], 1] if volume.origins is None else volume.origins[voxel[2]]
            position = (origin + volume.affine[:3, :2] @ voxel[:2]).round(2).tolist()
        return {
            "number": self.peak_number,
            "title": self.case.stacks.title(self.peak_number),
            "voxel": voxel.tolist(),
            "position": position,
            "concentration": self.concentration,
            "stands_out": self.stands_out,
        }

    @cached_property
    def _survey(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Evenly spaced voxel indices along each of the patient's axes, and the values on their grid."""
        counts = [
            length if name == self.volume.plane else min(length, _PLACES_IN_A_SLICE)
            for name, length in zip(PLANES, self._shape, strict=True)
        ]
        places = [
            ((np.arange(count) + 0.5) * length / count).astype(int)
            for count, length in zip(counts, self._shape, strict=True)
        ]
        return places, self.at(places)


def _spread(cells: int, voxels: int, margin: float) -> np.ndarray | None:
    """Return the matrix (voxels, cells) that interpolates linearly between cells, and keeps each cell's sum.

    The cells cover the axis, apart from the fraction `margin` at each end. Return None if each cell is one voxel.
    """
    if cells == voxels and not margin:
        return None
    samples = _SAMPLES_IN_A_CELL * -(-cells // voxels)
    places = ((np.arange(samples * voxels) + 0.5) / (samples * voxels) - margin) / (1 - 2 * margin) * cells
    distances = np.abs(places.clip(0.5, cells - 0.5)[:, None] - (np.arange(cells) + 0.5))
    weights = (1 - distances).clip(0) * ((places > 0) & (places < cells))[:, None]
    weights = weights.reshape(voxels, samples, cells).sum(axis=1)
    return weights / weights.sum(axis=0)
