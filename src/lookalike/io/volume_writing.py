"""Writing a mask or a map as a NIfTI file that lies on its volume in every viewer.

Libraries disagree on how to read a NIfTI header, and ITK refuses a sheared one. So the file copies the geometry of a
NIfTI source unchanged, and otherwise has a plain grid: evenly spaced, with perpendicular axes.
"""

import gzip
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lookalike.io.volumes import LPS_TO_RAS, Volume
from lookalike.storage.atomic import atomic_path

FrameSource = Callable[[int], np.ndarray]
"""A function that returns the values for the volume's stored frame k, with the shape (I, J)."""

_GEOMETRY = (
    *("pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
# A frame counts as lying on the grid if it is off by at most this share of a voxel. A finer grid has at most this many
# planes for each frame.
_ON_THE_GRID, _MOST_PLANES_FOR_A_FRAME = 0.1, 8


@dataclass(frozen=True)
class _Grid:
    shape: tuple[int, int, int]
    affine: np.ndarray
    frames: Sequence[int]
    """The volume's frame that each plane of the grid shows."""
    offsets: np.ndarray
    """Where each frame's first voxel lies within its plane, as (K, 2)."""


def needs_resampling(volume: Volume) -> bool:
    """Return whether a file for this volume has another grid than the volume, which is tilted or unevenly spaced."""
    return _grid_of(volume).shape != volume.shape


def copies_of_frames(volume: Volume) -> np.ndarray:
    """Return in how many planes of the written file each frame of the volume appears. It is 1 for even spacing."""
    return np.bincount(_grid_of(volume).frames, minlength=volume.shape[2])


def write_on_volume(time_points: Sequence[FrameSource], dtype: DTypeLike, volume: Volume, path: Path) -> None:
    """Write values for each voxel of `volume` to a `.nii` or `.nii.gz` file, one frame at a time and atomically.

    Several `time_points` are stored along a fourth axis, and so are the frames of a loop. If the volume needs
    resampling, each voxel of the file takes the value of the volume's nearest voxel, or 0 outside the volume.
    """
    grid, is_loop = _grid_of(volume), not volume.is_spatial and volume.affine is not None
    shape = (*grid.shape, len(time_points)) if not is_loop else (*grid.shape[:2], 1, grid.shape[2] * len(time_points))
    header = _header_for(volume, grid.affine, shape if shape[3] > 1 else shape[:3], dtype)
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        stream: Any = gzip.GzipFile("", "wb", 1, file, 0) if path.suffix.lower() == ".gz" else file
        with stream:
            header.write_to(stream)
            for frame_of in time_points:
                for frame in grid.frames:
                    plane, (left, top) = np.zeros(grid.shape[:2], dtype), grid.offsets[frame]
                    plane[left : left + volume.shape[0], top : top + volume.shape[1]] = frame_of(frame)
                    stream.write(plane.tobytes("F"))


def _header_for(volume: Volume, affine: np.ndarray, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Return a new header. It takes only the geometry from a NIfTI source, whose texts may name the patient."""
    import nibabel

    source = volume.header
    header = nibabel.Nifti2Header() if isinstance(source, nibabel.Nifti2Header) else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    if source is None:
        header.set_qform(affine, "scanner")
        header.set_sform(affine, "scanner")
        header.set_xyzt_units("mm")
    else:
        for name in _GEOMETRY:
            header[name] = source[name]
    return header


def _grid_of(volume: Volume) -> _Grid:
    """Return a plain grid whose planes are parallel to the volume's frames, and that covers all of them."""
    width, height, depth = volume.shape
    affine = LPS_TO_RAS @ np.diag([*volume.spacing, 1]) if volume.affine is None else volume.affine.copy()
    same_voxels = _Grid(volume.shape, affine, range(depth), np.zeros((depth, 2), int))
    if volume.header is not None or depth == 1 or not volume.is_spatial:
        return same_voxels
    origins = affine[:3, 3] + np.outer(range(depth), affine[:3, 2]) if volume.origins is None else volume.origins
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    normal *= np.sign(normal @ affine[:3, 2]) / np.linalg.norm(normal)
    # Each frame's place: its shift along I and J in pixels, and its distance from the first frame in millimetres.
    places = np.linalg.solve(np.column_stack([affine[:3, :2], normal]), (origins - origins[0]).T).T
    shifts, distances = places[:, :2].round().astype(int), places[:, 2]
    planes = np.linspace(0, distances[-1], depth)
    if np.abs(planes - distances).max() > _ON_THE_GRID * planes[1]:
        count = np.ceil(distances[-1] / np.diff(distances).min() - _ON_THE_GRID) + 1
        planes = np.linspace(0, distances[-1], int(np.clip(count, depth + 1, _MOST_PLANES_FOR_A_FRAME * depth)))
    affine[:3, 2], affine[:3, 3] = planes[1] * normal, origins[0] + affine[:3, :2] @ shifts.min(axis=0)
    nearest = np.searchsorted((distances[1:] + distances[:-1]) / 2, planes).tolist()
    wider, higher = np.ptp(shifts, axis=0).tolist()
    return _Grid((width + wider, height + higher, len(planes)), affine, nearest, shifts - shifts.min(axis=0))
