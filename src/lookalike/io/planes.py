"""The three anatomical planes of a volume, and sections that cut across its slices.

An array in patient order has three axes that point to the patient's right, to the front and to the head. Further axes,
such as the colours, come after those.
"""

from contextlib import suppress
from itertools import pairwise

import numpy as np
from PIL import Image

from lookalike.io.raster import Window
from lookalike.io.reader import UnreadableImage
from lookalike.io.volumes import PLANES, UP_AND_LEFT, Volume

_FEWEST_VOXELS, _LEAST_DEPTH = 16, 1 / 4
_MOST_SAMPLES = 256


def is_thick(volume: Volume) -> bool:
    """Return whether a volume is deep enough, in voxels and in millimetres, for all three planes to show anatomy."""
    extent = np.multiply(volume.shape, volume.spacing)
    return bool(
        volume.is_spatial and min(volume.shape) >= _FEWEST_VOXELS and extent.min() >= _LEAST_DEPTH * np.median(extent)
    )


def in_patient_order(volume: Volume, by_stored_axis: tuple[float, ...]) -> np.ndarray:
    """Reorder three values, such as a volume's shape or its spacing, from the stored axes to the patient's."""
    return np.array(by_stored_axis)[volume.orientation[:, 0].argsort()]


def as_images(values: np.ndarray, plane: str) -> np.ndarray:
    """Return an array in patient order as the images (N, H, W) of a plane, as radiologists view them."""
    normal = PLANES.index(plane)
    return np.moveaxis(values, (normal, *UP_AND_LEFT[normal]), (0, 1, 2))[:, ::-1, ::-1]


def from_images(images: np.ndarray, plane: str) -> np.ndarray:
    """Return the images (N, H, W) of a plane as an array in patient order. This is the inverse of `as_images`."""
    normal = PLANES.index(plane)
    return np.moveaxis(images[:, ::-1, ::-1], (0, 1, 2), (normal, *UP_AND_LEFT[normal]))


def _sampled_slices(volume: Volume) -> list[int]:
    count = min(len(volume), _MOST_SAMPLES)
    return [int((number + 0.5) * len(volume) / count) for number in range(count)]


def displayed_voxels(volume: Volume, window: Window | None) -> np.ndarray:
    """Return the volume as it is displayed, as uint8 RGB in patient order with at most 256 samples along each axis.

    That takes at most 50 MB. Of a longer scan only evenly spaced slices are read, and a damaged slice stays black.
    """
    (width, height), slices = (min(length, _MOST_SAMPLES) for length in volume.size), _sampled_slices(volume)
    images = np.zeros((len(slices), height, width, 3), np.uint8)
    for image, index in zip(images, slices, strict=True):
        with suppress(UnreadableImage):
            image[:] = np.asarray(volume.image(index, window).resize((width, height), Image.Resampling.BOX))
    return from_images(images, volume.plane)


def cut_through(volume: Volume, voxels: np.ndarray, plane: str, depth: float) -> Image.Image:
    """Return one image of a plane from a volume's `displayed_voxels`, with unevenly spaced slices in their places.

    `depth` is the cut's position along the plane's normal, from 0 to 1.
    """
    normal, across = PLANES.index(plane), PLANES.index(volume.plane)
    layer = voxels.take([int(depth * voxels.shape[normal])], normal)
    if volume.origins is not None and volume.axis == 2 and plane != volume.plane:
        origins = volume.origins[[volume.stored_index(number) for number in _sampled_slices(volume)]]
        depths = np.linalg.norm(origins - origins[0], axis=1)
        # The cut reaches half a slice beyond the centres of the first and the last slice.
        centres = (np.arange(_MOST_SAMPLES) + 0.5) * len(depths) / _MOST_SAMPLES - 0.5
        places = np.interp(centres * depths[-1] / (len(depths) - 1), depths, np.arange(len(depths)))
        before, share = places.astype(int), np.expand_dims(places % 1, [axis for axis in range(4) if axis != across])
        blended = (1 - share) * layer.take(before, across) + share * layer.take(before + 1, across, mode="clip")
        layer = blended.round().astype(np.uint8)
    return with_square_pixels(volume, as_images(layer, plane)[0], plane)


def section_counts(volume: Volume, most: int) -> dict[str, int]:
    """Return how many sections a volume gets in each of the two planes that cut across its slices."""
    lengths = in_patient_order(volume, volume.shape).astype(int).tolist()
    counts = {plane: min(most, length) for plane, length in zip(PLANES, lengths, strict=True) if plane != volume.plane}
    return dict(reversed(counts.items()))


def sections(volume: Volume, voxels: np.ndarray, plane: str, count: int) -> list[Image.Image]:
    """Cut a volume's `displayed_voxels` into equally thick slabs, and return the mean of each with square pixels."""
    images = as_images(voxels, plane)
    edges = np.linspace(0, len(images), count + 1).round().astype(int)
    slabs = (images[start:end].mean(axis=0, dtype=np.float32) for start, end in pairwise(edges))
    return [with_square_pixels(volume, slab.round().astype(np.uint8), plane) for slab in slabs]


def with_square_pixels(volume: Volume, pixels: np.ndarray, plane: str) -> Image.Image:
    """Stretch an image that spans the whole volume in a plane, so that it has the volume's proportions."""
    extent = in_patient_order(volume, tuple(np.multiply(volume.shape, volume.spacing)))
    height, width = extent[list(UP_AND_LEFT[PLANES.index(plane)])]
    scale = min(1 / min(volume.spacing), _MOST_SAMPLES / max(height, width))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC)
