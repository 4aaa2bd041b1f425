"""Confirming that two images which look alike as thumbnails show the same picture.

Two eyes, knees or heads share their outline and their layout, and images from one device share its frame. These are
edges, and any two edges agree once they are aligned. So the images are registered, and each small block is compared
only in the direction in which it varies least. That direction runs along an edge, where only the texture is left.
"""

import math
from functools import lru_cache

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter1d, map_coordinates

from lookalike.cache.records import FINE_SIDE

_SMALLEST_SIDE = 16
_SIDES, _LEAST_AGREEMENT = (32, 64, 128), (0.9, 0.7, 0.42)
"""The lowest correlation that confirms a pair at each image size.

Smaller images need a higher correlation, because more of what they show is anatomy that all patients share.
"""
_STRICTER_WITHIN_A_GROUP = 0.55
"""For two images of the same group, the required correlation moves this fraction of the way towards 1."""
_TEXTURE_SIGMA = 1.1
_FAINTEST_TEXTURE = 0.15
"""The faintest texture that counts, in grey levels per pixel. Fainter texture is mostly rounding and compression."""
_EDGE_LEAKAGE = 0.1
"""The share of a curved edge's gradient energy that can be mistaken for texture along that edge."""
_REGISTRATION_STEPS = 6


def agreement_margin(first: Image.Image, second: Image.Image, same_group: bool = False) -> float:
    """Return by how much the correlation of two images' texture exceeds the threshold for a copy.

    A negative result means that the images are not copies. Both images must be grey and in the same pose. They are
    compared at the resolution of the smaller image, up to `FINE_SIDE` pixels. Images of the `same_group` must agree
    more closely, because neighbouring slices or frames of one patient share part of their texture.
    """
    first, second = first.convert("F"), second.convert("F")
    side = max(_SMALLEST_SIDE, min(FINE_SIDE, *first.size, *second.size))
    fixed, moving = _resized(first, side), _resized(second, side)
    # Try without registration first, because it is slow and most copies are already aligned.
    margin = _agreement(fixed, moving) - _least_agreement(side, same_group)
    if margin < 0 and (half := side // 2) >= _SIDES[0]:
        # Strong compression damages the finest texture, but moves nothing. Coarser texture may make up for the loss.
        coarser = _agreement(_resized(first, half), _resized(second, half)) - _least_agreement(half, same_group)
        margin += max(0, coarser)
    if margin < 0:
        margin = max(margin, _agreement(fixed, _registered(fixed, moving)) - _least_agreement(side, same_group))
    return margin


def _least_agreement(side: int, same_group: bool) -> float:
    least = float(np.interp(np.log(side), np.log(_SIDES), _LEAST_AGREEMENT))
    return least + same_group * _STRICTER_WITHIN_A_GROUP * (1 - least)


def _resized(image: Image.Image, side: int) -> np.ndarray:
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))


def _agreement(first: np.ndarray, second: np.ndarray) -> float:
    """Return the weighted mean correlation of the two images' texture over small blocks.

    Blank blocks, and blocks that hold only an edge, have almost no weight.
    """
    ours, theirs = _block_gradients(first), _block_gradients(second)
    structure_tensors = (ours @ ours.swapaxes(1, 2) + theirs @ theirs.swapaxes(1, 2)) / (2 * ours.shape[2])
    energies, directions = np.linalg.eigh(structure_tensors)
    ours, theirs = ((directions[:, :, :1] * gradients).sum(axis=1) for gradients in (ours, theirs))
    texture = np.sqrt((ours**2).mean(axis=1) * (theirs**2).mean(axis=1))
    correlations = (ours * theirs).mean(axis=1) / np.maximum(texture, 1e-9)
    weights = texture**2 / (texture**2 + (_FAINTEST_TEXTURE**2 + _EDGE_LEAKAGE * energies[:, 1]) ** 2)
    # Weight the margins down, so that lettering there cannot outweigh a small subject in the middle.
    window = np.hanning(math.isqrt(len(weights)) + 2)[1:-1]
    weights *= np.outer(window, window).ravel()
    return float(weights @ correlations / max(weights.sum(), 1e-9))


def _block_gradients(image: np.ndarray) -> np.ndarray:
    """Return the vertical and horizontal gradients of the image's fine texture, as (blocks, 2, pixels in a block)."""
    side = len(image)
    block = 8 if side >= 96 else 6 if side >= 48 else 4
    count = (side - 2) // block
    inner = slice(start := (side - count * block) // 2, start + count * block)
    gradients = np.array(np.gradient(_band_passed(image, _TEXTURE_SIGMA)))[:, inner, inner]
    return gradients.reshape(2, count, block, count, block).transpose(1, 3, 0, 2, 4).reshape(count**2, 2, -1)


def _registered(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Return `moving` after the small affine warp that best aligns it with `fixed` (Lucas-Kanade, coarse to fine)."""
    side = len(fixed)
    grid = np.indices(fixed.shape, np.float32)
    basis = np.concatenate([np.ones_like(grid[:1]), grid / side - 0.5])
    warp = np.zeros((2, 3), np.float32)
    for sigma in (max(1, side / 64), 1):
        target, source = _contrast_normalised(fixed, sigma), _contrast_normalised(moving, sigma)
        step = max(1, round(sigma * side / 64))
        points, terms, wanted = (values[..., ::step, ::step] for values in (grid, basis, target))
        points, terms = points.reshape(2, -1), terms.reshape(3, -1)
        slopes = (np.array(np.gradient(target))[:, ::step, ::step].reshape(2, 1, -1) * terms).reshape(6, -1)
        solver = np.linalg.inv(slopes @ slopes.T + 0.01 * np.eye(6, dtype=np.float32)) @ slopes
        for _ in range(_REGISTRATION_STEPS):
            moved = map_coordinates(source, points + warp @ terms, order=1, mode="nearest")
            warp += (solver @ (wanted.ravel() - moved)).reshape(2, 3)
    return map_coordinates(moving, grid + np.tensordot(warp, basis, 1), order=1, mode="nearest")


def _contrast_normalised(image: np.ndarray, sigma: float) -> np.ndarray:
    """Return the band-passed image with equal contrast everywhere, so that no bright frame dominates registration."""
    band = _band_passed(image, sigma)
    return band / np.sqrt(_blurred(band**2, 4 * sigma) + 0.25)


def _band_passed(image: np.ndarray, sigma: float) -> np.ndarray:
    return _blurred(image, sigma) - _blurred(image, 2 * sigma)


def _blurred(image: np.ndarray, sigma: float) -> np.ndarray:
    matrix = _blur_matrix(len(image), sigma)
    return matrix @ image @ matrix.T


@lru_cache(64)
def _blur_matrix(side: int, sigma: float) -> np.ndarray:
    """Return the matrix of a 1D Gaussian blur. At these sizes, two matrix products are much faster than a filter."""
    return gaussian_filter1d(np.eye(side, dtype=np.float32), sigma, axis=0)
