"""The one interface between a network and everything that uses it: pixels in, NumPy arrays out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from lookalike.inference.description import Description, Subspaces

Precision = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class ImageOutputs:
    """A network's outputs for B images, each of which it saw separately. All arrays are float32."""

    embeddings: np.ndarray
    """(B, D): the raw embeddings, with the subspaces side by side and not yet normalised."""
    appearances: np.ndarray
    """(B, C): each image's features from an intermediate layer of the backbone, averaged over the positions.

    That layer is the last frozen one or, if the model has no usable frozen features, one in the middle.
    """
    gate_scores: np.ndarray
    """(B,): the scores whose softmax over a case's images gives each image's weight. They are zero without a gate."""
    positions: np.ndarray | None = None
    """(B, h, w, D): what each position adds to the raw embedding. It is None unless the caller asked for positions."""
    unplaced: np.ndarray | None = None
    """(B, D): the part of the raw embedding that belongs to no position. It is None whenever `positions` is None."""

    def as_table(self) -> np.ndarray:
        """Return a table (B, D + C + 1) with each image's embedding, appearance and gate score in one row."""
        return np.column_stack([self.embeddings, self.appearances, self.gate_scores])

    @classmethod
    def from_tables(cls, tables: Iterable[np.ndarray], dim: int) -> "ImageOutputs":
        """Join tables or single rows from `as_table`, whose embeddings have `dim` dimensions."""
        table = np.vstack(list(tables))
        return cls(table[:, :dim], table[:, dim:-1], table[:, -1])


class Backend(Protocol):
    """Runs one model's network. Several threads may call `run` at the same time."""

    @property
    def description(self) -> Description: ...

    @property
    def subspaces(self) -> Subspaces: ...

    @property
    def identity(self) -> str:
        """A hash that is equal for two models that embed alike. Galleries and predictors are stored with it."""

    @property
    def precision(self) -> str:
        """The name of the number format that the network runs in, such as `float32`.

        It is part of the outputs' cache key.
        """

    @property
    def batch_size(self) -> int:
        """How many images to give to `run` at once."""

    def run(self, pixels: np.ndarray, positions: bool = False, as_searched: bool = True) -> ImageOutputs:
        """Run the network on uint8 pixels (B, H, W, 3).

        Each position's vector costs extra time, so it is computed only if `positions` is true. The positions add up
        to the embedding that a search uses. Without `as_searched` they may miss it by a rounding error, to save time.
        """
