"""The similarity of two images, taken apart."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from lookalike.data.views import Box
from lookalike.explain.spread import Spread

_PAIRS = 5


@dataclass(frozen=True)
class Explanation:
    similarity: float
    subspaces: np.ndarray
    """(K,): each subspace's share. They sum to the similarity."""
    map_a: np.ndarray
    map_b: np.ndarray
    """(K, h, w): each region's signed share. `map_a.sum() + whole_a` is the similarity, and likewise for b."""
    whole_a: float
    whole_b: float
    """The share of a class token that belongs to no region; else 0."""
    box_a: Box
    box_b: Box
    """The part of each image that its map covers, as fractions: left, top, right, bottom."""
    pairs: list[dict[str, Any]]
    """The strongest matching regions, best first, none used twice: boxes `a` and `b`, and their `share`."""

    def as_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in values.items()}


def explain(a: Spread, b: Spread) -> Explanation:
    vector_a, vector_b = a.vector, b.vector
    return Explanation(
        similarity=float(vector_a @ vector_b),
        subspaces=a.by_subspace(vector_a * vector_b),
        map_a=a.by_subspace(a.parts * vector_b).transpose(2, 0, 1),
        map_b=b.by_subspace(b.parts * vector_a).transpose(2, 0, 1),
        whole_a=float(a.whole @ vector_b),
        whole_b=float(b.whole @ vector_a),
        box_a=a.box,
        box_b=b.box,
        pairs=_strongest_pairs(a, b),
    )


def pair_shares(a: Spread, b: Spread) -> np.ndarray:
    """(cells of a, cells of b): what each pair of cells adds to the similarity. Cells are numbered row by row."""
    return a.parts.reshape(-1, a.parts.shape[2]) @ b.parts.reshape(-1, b.parts.shape[2]).T


def _strongest_pairs(a: Spread, b: Spread) -> list[dict[str, Any]]:
    shares, pairs = pair_shares(a, b), []
    for _ in range(_PAIRS):
        first, second = divmod(int(shares.argmax()), shares.shape[1])
        if shares[first, second] <= 0:
            break
        pairs.append({"a": _cell_box(a, first), "b": _cell_box(b, second), "share": float(shares[first, second])})
        shares[first, :] = shares[:, second] = 0
    return pairs


def _cell_box(spread: Spread, cell: int) -> Box:
    (rows, columns), (left, top, right, bottom) = spread.parts.shape[:2], spread.box
    row, column = divmod(cell, columns)
    width, height = (right - left) / columns, (bottom - top) / rows
    return left + column * width, top + row * height, left + (column + 1) * width, top + (row + 1) * height
