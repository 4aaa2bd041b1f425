"""The masks of one image in little memory, since a training keeps those of many slices and structures."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lookalike.io.masks import Regions, mask_at_size
from lookalike.io.structures import Structure, masks_of, structures_shown_by


@dataclass(frozen=True, slots=True)
class PackedRegions:
    """An image's regions, compressed. A region takes a few hundred bytes, and an absent structure takes none."""

    shape: tuple[int, ...]
    keys: tuple[str | int, ...]
    """The name or value of each region that has a pixel."""
    bits: bytes

    @classmethod
    def at_size(cls, regions: Regions, size: Sequence[int]) -> "PackedRegions":
        """Resize the regions to this height and width, and pack them."""
        marked = {key: mask_at_size(mask, size) for key, mask in regions.marked.items() if mask.any()}
        return cls(tuple(size), tuple(marked), zlib.compress(np.packbits(np.array([*marked.values()], bool)).tobytes()))

    def present(self, structures: Sequence[Structure]) -> np.ndarray:
        """Return whether the image shows each structure, as booleans (K,)."""
        present = np.zeros(len(structures) or 1, bool)
        present[[index for key in self.keys for index in structures_shown_by(key, self.keys, structures)]] = True
        return present

    def masks(self, structures: Sequence[Structure]) -> np.ndarray:
        """Return the mask of each structure as booleans (K, H, W)."""
        shape = len(self.keys), *self.shape
        planes = np.unpackbits(np.frombuffer(zlib.decompress(self.bits), np.uint8))[: math.prod(shape)]
        regions = Regions(self.shape, dict(zip(self.keys, planes.view(bool).reshape(shape), strict=True)))
        return masks_of(regions, structures)
