"""What the encoder gives for images and for cases."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.io.files import absolute
from lookalike.io.slides import box_of


@dataclass(frozen=True)
class Parts:
    """The images of one case, in their order."""

    images: list[tuple[str, int | None]]
    """Each one's path from the case's, and its place in that file."""
    vectors: np.ndarray
    """(P, D), which sum to the case's. That of a damaged or blank image is zero."""
    alone: np.ndarray | None = None
    """(P, D + C): the vector and the appearance that each image has by itself, or zeros if it is damaged or blank.

    A model of single images predicts from these. A model of cases keeps them only on request.
    """

    @classmethod
    def of(
        cls,
        case: Path,
        images: Iterable[Sequence[Any]],
        used: Sequence[int],
        vectors: np.ndarray,
        alone: np.ndarray | None = None,
    ) -> "Parts":
        """`vectors` and `alone` have a row for each of the `used` images."""
        names = [(os.path.relpath(path, case), place) for path, place in images]

        def padded(rows: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(names), rows.shape[1]), np.float32)
            whole[list(used)] = rows
            return whole

        return cls(names, padded(vectors), None if alone is None else padded(alone))

    def each_alone(self) -> tuple[np.ndarray, "Encoded"]:
        """The numbers of the images that are neither damaged nor blank, and those images as single images."""
        assert self.alone is not None
        numbers = np.flatnonzero(self.alone.any(axis=1))
        return numbers, Encoded(*np.hsplit(self.alone[numbers], [self.vectors.shape[1]]))

    def described(self, case: Path, number: int) -> dict[str, Any]:
        """As results name an image."""
        path = absolute(case / self.images[number][0])
        return {"number": number, "path": str(path), "slice": self.images[number][1], "box": box_of(path)}


@dataclass(frozen=True)
class Encoded:
    vectors: np.ndarray
    """(N, D), of unit length."""
    appearances: np.ndarray
    """(N, C): the mean of the frozen or middle features, by which a probe predicts and odd images are told."""
    parts: np.ndarray | None = None
    """(N,) each one's `Parts`, or None for a single image. None if all are."""

    def __getitem__(self, rows: slice | np.ndarray) -> "Encoded":
        return Encoded(self.vectors[rows], self.appearances[rows], None if self.parts is None else self.parts[rows])

    def image_count(self, row: int) -> int:
        return len(parts.images) if self.parts is not None and (parts := self.parts[row]) else 1

    def by_image(self) -> tuple[np.ndarray, np.ndarray, "Encoded"]:
        """Each usable image by itself, after the row of its case and its number in that case."""
        if self.parts is None:
            return np.arange(len(self.vectors)), np.zeros(len(self.vectors), int), self
        numbers, images = zip(
            *(
                parts.each_alone()
                if parts
                else (np.zeros(1, int), Encoded(self.vectors[[row]], self.appearances[[row]]))
                for row, parts in enumerate(self.parts)
            ),
            strict=True,
        )
        rows = np.repeat(np.arange(len(numbers)), list(map(len, numbers)))
        return rows, np.concatenate(numbers), Encoded.joining(images)

    @classmethod
    def joining(cls, batches: Iterable["Encoded"]) -> "Encoded":
        batches, parts = list(batches), None
        if any(one.parts is not None for one in batches):
            parts = np.concatenate(
                [np.full(len(one.vectors), None) if one.parts is None else one.parts for one in batches]
            )
        return cls(
            np.concatenate([one.vectors for one in batches]),
            np.concatenate([one.appearances for one in batches]),
            parts,
        )
