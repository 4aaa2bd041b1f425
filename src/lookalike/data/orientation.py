"""Whether images have a right way up, and a left and a right: whether a flipped one would pass for one of them."""

import numpy as np

_MOST_IMAGES = 1000
# If a flip changes nothing, half of the images have a flipped one as their nearest. Of radiographs upside down, 1%.
_LEAST_SHARE_FLIPPED = 0.3
_STANDARD_ERRORS = 2.5


def suitable_flips(thumbnails: np.ndarray, groups: np.ndarray, rows: np.ndarray | None = None) -> tuple[bool, bool]:
    """Horizontal and vertical, from grey images (N, H, W). A flip suits unless the images clearly speak against it."""
    rows = np.random.default_rng(0).permutation(np.arange(len(thumbnails)) if rows is None else rows)[:_MOST_IMAGES]
    images, own_group = thumbnails[rows].astype(np.float32), groups[rows, None] == groups[rows]
    images -= images.mean(axis=(1, 2), keepdims=True)
    images /= np.linalg.norm(images, axis=(1, 2), keepdims=True) + 1e-6

    def nearest(others: np.ndarray) -> np.ndarray:
        return np.where(own_group, -2, np.tensordot(images, others, ((1, 2), (1, 2)))).max(axis=1).round(4)

    def suits(axis: int) -> bool:
        share = (1 + np.sign(nearest(np.flip(images, axis)) - plain).mean()) / 2
        return bool(share >= min(_LEAST_SHARE_FLIPPED, 0.5 - _STANDARD_ERRORS * 0.5 / len(rows) ** 0.5))

    plain = nearest(images)
    return suits(2), suits(1)
