"""Images with nothing to see in them: those of one tone, and masks among photographs."""

from collections import Counter

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from lookalike.data.dataset import Dataset
from lookalike.data.images.tones import Window

_SAME_TONE = 3
_NEARLY_ALL = 0.98
# A series may well end in a few empty slices.
_LEAST_BLANK, _LEAST_MASKS, _LEAST_PHOTOGRAPHS = 0.05, 0.02, 0.2
_LEAST_WINDOWED_MASKS = 0.2
_AT_ONCE = 4096


def takes_window(kind: str) -> bool:
    """A deep image's format has its depth after a comma, as in "PNG, 16 bits"."""
    return kind.startswith("DICOM") or "," in kind


def warn_of_flat_images(
    dataset: Dataset, grey: np.ndarray, formats: list[str], window: Window | None
) -> dict[str, list[int]]:
    """`grey` holds the samples' thumbnails: uint8 (N, side, side). Returns the rows of each warning."""
    parts = [_judged(grey[start : start + _AT_ONCE]) for start in range(0, len(grey), _AT_ONCE)]
    blank, mask_like, clipped = np.concatenate(parts, axis=1)
    windowed = np.array([takes_window(kind) for kind in formats])
    # A window that misses the tissue leaves a white body on a flat ground.
    if (clipped & windowed).mean() > 0.5:
        blank |= clipped & windowed
    mask_like &= ~blank
    # A window also flattens the last slices of a series, which show little but bone.
    if (mask_like & windowed).mean() < _LEAST_WINDOWED_MASKS:
        mask_like &= ~windowed

    def names(chosen: np.ndarray) -> list[str]:
        return [dataset.cases[row].path.name for row in np.flatnonzero(chosen)]

    labels, suspects = dataset.labels(), {}
    sizes = Counter(labels.tolist())
    fills_a_class = any(2 * count > sizes[label] for label, count in Counter(labels[blank].tolist()).items())
    if blank.mean() >= _LEAST_BLANK or fills_a_class:
        suspects["blank"] = np.flatnonzero(blank).tolist()
        remedy = _remedy(windowed[blank].mean() >= 0.5, window)
        dataset.warn(
            f"{blank.sum():,} of {len(blank):,} images come out in one tone, or nearly. {remedy}", names(blank), limit=4
        )
    if mask_like.sum() >= max(2, _LEAST_MASKS * len(blank)) and (~blank & ~mask_like).mean() >= _LEAST_PHOTOGRAPHS:
        suspects["mask"] = np.flatnonzero(mask_like).tolist()
        dataset.warn(
            f"These data seem to hold two kinds of file, since at least {mask_like.sum():,} of {len(blank):,} images "
            "have only a few flat tones. If they are masks, move them away, or list only the images in a table.",
            names(mask_like),
            limit=4,
        )
    return suspects


def _remedy(windowed: bool, window: Window | None) -> str:
    if not windowed:
        return "If they are empty or are masks, remove them. Otherwise export them again with more contrast."
    if window:
        return (
            "--window seems to miss their values. Leave it out, or move its centre if the files store their values "
            "with an offset, such as 1024 or 32768 for CT."
        )
    return "Their own window or range seems to miss what they show. Pass one that fits, as --window CENTRE,WIDTH."


def _judged(grey: np.ndarray) -> np.ndarray:
    """bool (3, N): of one tone; of a few flat tones; of those, with a part burnt out to white."""
    values = np.sort(grey.reshape(len(grey), -1), axis=1).astype(np.int16)
    blank = (np.abs(values - values[:, [values.shape[1] // 2]]) <= _SAME_TONE).mean(axis=1) >= _NEARLY_ALL
    flat = maximum_filter(grey, (1, 3, 3)) - minimum_filter(grey, (1, 3, 3)) <= 1
    # Shrinking blurs a mask's edges, but each stays near a flat part. Texture does not.
    only_edges = maximum_filter(flat, (1, 7, 7)).mean(axis=(1, 2)) >= _NEARLY_ALL
    plateaus = np.sort(np.where(flat, grey.astype(np.int16) // 8, -1).reshape(len(grey), -1), axis=1)
    levels = (np.diff(plateaus, axis=1) > 0).sum(axis=1)
    exactly_two = (np.diff(values, axis=1) > 0).sum(axis=1) == 1
    apart = plateaus[:, -1] - np.where(plateaus < 0, 32, plateaus).min(axis=1) >= 4
    mask_like = exactly_two | (only_edges & apart & (levels <= 5) & (flat.mean(axis=(1, 2)) >= 0.4))
    clipped = mask_like & ((values == 255).mean(axis=1) >= 0.05)
    return np.stack([blank, mask_like, clipped])
