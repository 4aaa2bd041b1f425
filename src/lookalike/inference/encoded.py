"""The embeddings that the encoder returns for images and for cases."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lookalike.data.stacks import Stacks
from lookalike.io.slides import box_of
from lookalike.io.video import frame_title, seconds_of, time_of


@dataclass(frozen=True)
class Parts:
    """The images of one case in their order, and what each image adds to the case's embedding."""

    images: list[tuple[str, int | None]]
    """For each image, its path relative to the case's path, and its slice or frame number if the file has several."""
    vectors: np.ndarray
    """(P, D): what each image adds to the case's vector, which is their sum. A damaged or blank image adds zero."""
    alone: np.ndarray | None = None
    """(P, D + C): each image's vector and appearance when it is embedded alone, or zeros if it is damaged or blank.

    A model of single images predicts from these rows. A model of cases keeps them only on request.
    """
    stacks: Stacks = field(default_factory=Stacks)

    @property
    def are_sections(self) -> np.ndarray:
        """(P,): whether each image is a section across a volume's slices, and so is no image of the user's files."""
        return self.stacks.are_sections(np.arange(len(self.images)))

    @classmethod
    def of(
        cls,
        case: Path,
        images: Iterable[Sequence[Any]],
        used: Sequence[int],
        vectors: np.ndarray,
        alone: np.ndarray | None,
        stacks: Stacks,
    ) -> "Parts":
        """Make the parts of a case from arrays that have rows only for the images whose numbers are in `used`.

        The other images, which are damaged or blank, get rows of zeros.
        """
        names = [(os.path.relpath(path, case), place) for path, place in images]

        def padded(rows: np.ndarray) -> np.ndarray:
            whole = np.zeros((len(names), rows.shape[1]), np.float32)
            whole[list(used)] = rows
            return whole

        return cls(names, padded(vectors), None if alone is None else padded(alone), stacks)

    def as_single_images(self) -> tuple[np.ndarray, "Encoded"]:
        """Return the numbers of the images that are not damaged, blank or sections, and their separate embeddings."""
        assert self.alone is not None
        numbers = np.flatnonzero(self.alone.any(axis=1) & ~self.are_sections)
        return numbers, Encoded(*np.hsplit(self.alone[numbers], [self.vectors.shape[1]]))

    def described(self, case: Path, number: int) -> dict[str, Any]:
        """Return how results identify one of the case's images. `Explanation.images_a` lists the keys."""
        path = Path(os.path.normpath(case / self.images[number][0]))
        in_file = {"path": str(path), "slice": self.images[number][1], "box": box_of(path)}
        plane = {"plane": plane_name} if (plane_name := self.stacks.name(number)[1]) else {}
        return (
            {"number": number, "title": frame_title(path) or self.stacks.title(number)}
            | in_file
            | plane
            | time_of(path)
        )

    @cached_property
    def seconds(self) -> np.ndarray:
        """(P,): the time of each image in its video, or NaN for an image that is not a frame of a video."""
        return np.array([seconds_of(Path(path)) for path, _ in self.images], float)


@dataclass(frozen=True)
class Encoded:
    """The embeddings of N images or cases."""

    vectors: np.ndarray
    """(N, D): the embeddings, each of unit length."""
    appearances: np.ndarray
    """(N, C): the mean features from the frozen or middle layers of the backbone.

    The linear probe predicts from them, and they are used to recognise unfamiliar images.
    """
    parts: np.ndarray | None = None
    """(N,): each case's `Parts`, or None for a single image. The attribute is None if all rows are single images."""

    def __getitem__(self, rows: slice | np.ndarray) -> "Encoded":
        return Encoded(self.vectors[rows], self.appearances[rows], None if self.parts is None else self.parts[rows])

    def image_count(self, row: int) -> int:
        return len(parts.images) if self.parts is not None and (parts := self.parts[row]) else 1

    def seconds(self, rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return the time in its video of the image with each number in each row's case, or NaN for other images."""
        cases = [None] * len(rows) if self.parts is None else self.parts[rows]
        return np.array([parts and parts.seconds[number] for parts, number in zip(cases, numbers, strict=True)], float)

    def by_image(self) -> tuple[np.ndarray, np.ndarray, "Encoded"]:
        """List every usable image separately.

        Return the row of each image's case, each image's number within its case, and the images' embeddings.
        """
        if self.parts is None:
            return np.arange(len(self.vectors)), np.zeros(len(self.vectors), int), self
        numbers, images = zip(
            *(
                parts.as_single_images()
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
        """Concatenate the rows of several batches."""
        batches, parts = list(batches), None
        if any(batch.parts is not None for batch in batches):
            parts = np.concatenate(
                [np.full(len(batch.vectors), None) if batch.parts is None else batch.parts for batch in batches]
            )
        return cls(
            np.concatenate([batch.vectors for batch in batches]),
            np.concatenate([batch.appearances for batch in batches]),
            parts,
        )
