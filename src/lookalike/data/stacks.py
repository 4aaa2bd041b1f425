"""The stacks into which a case's images fall: one for each sequence of a scan, in each plane that a model sees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Stacks:
    """Says to which stack each image of a case belongs. Images are addressed by their numbers in the case, from 0."""

    runs: Sequence[Sequence[Any]] = ()
    """The sequence, the plane and the length of each run of consecutive images. Without runs, the case is one stack.

    The plane is empty for the slices that a scan was read in. The sequence is empty unless the model knows it.
    """

    @classmethod
    def of(cls, images: Iterable[tuple[str, str]]) -> "Stacks":
        """Make the stacks from the sequence and the plane of each image."""
        runs = [[*stack, len(list(run))] for stack, run in groupby(images)]
        return cls(runs if any(sequence or plane for sequence, plane, _ in runs) else ())

    def indices(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return an index for each of these images, which is equal for the images of one stack."""
        names = [(sequence, plane) for sequence, plane, _ in self.runs]
        return np.array([names.index(name) for name in names] or [0])[self._runs_of(numbers)]

    def are_sections(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return whether each of these images is a section, which cuts across the slices that the scan was read in."""
        return np.array([bool(plane) for _, plane, _ in self.runs] or [False])[self._runs_of(numbers)]

    def log_priors(self, used: Sequence[int]) -> np.ndarray:
        """Return what to add to the gate's score of each usable image, so that all stacks start with equal weight.

        Otherwise a thousand axial slices would drown a few coronal sections. The result is zero for a single stack.
        """
        indices = self.indices(used)
        return np.log(len(used) / np.bincount(indices)[indices])

    def cover(self, used: Sequence[int]) -> int:
        """Return which of the usable images, by its place in `used`, stands for the case: the first stack's middle."""
        indices = self.indices(used)
        return int(np.flatnonzero(indices == indices[0])[np.sum(indices == indices[0]) // 2])

    def name(self, number: int) -> tuple[str, str]:
        """Return the sequence and the plane of an image."""
        sequence, plane, _ = self.runs[self._runs_of([number])[0]] if self.runs else ("", "", 0)
        return sequence, plane

    def title(self, number: int) -> str:
        """Return how an image is named for people, such as `image 17` or `flair coronal section 3`.

        People count from 1, and within the image's stack. The terminal, the pictures and the page all use this name.
        """
        (sequence, plane), indices = self.name(number), self.indices(np.arange(number + 1))
        return f"{sequence} {f'{plane} section' if plane else 'image'} {np.sum(indices == indices[-1])}".strip()

    def _runs_of(self, numbers: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.searchsorted(np.cumsum([length for *_, length in self.runs[:-1]]), numbers, "right")
