"""The similarity of two images, taken apart."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from lookalike.data.views import Box
from lookalike.explain.spread import Spread

_PAIRS = 5


@dataclass(frozen=True)
class Explanation:
    """The similarity of two images, `a` and `b`, in shares that add up to it. Get one from `Model.explain`.

    Attributes:
        similarity: The dot product of the two embeddings.
        subspaces: (K,): each subspace's share. They sum to the similarity.
        map_a: (K, h, w): the signed share of each region of `a`. `map_a.sum() + whole_a` is the similarity.
        map_b: The same for `b`.
        whole_a: The share that belongs to no region of `a`: that of a class token, and the `refinements`.
        whole_b: The same for `b`.
        box_a: The part of `a` that its map covers, as fractions: left, top, right, bottom.
        box_b: The same for `b`.
        pairs: The strongest matching regions, best first, none used twice: boxes `a` and `b`, and their `share`.
        subspace_names: What each subspace stands for, such as `diagnosis` and `appearance`.
        findings: For a model of several findings, each by name, from the likeliest: its `probability_a` and
            `probability_b`, and `map_a` and `map_b` (h, w), which are what each region adds to its log-odds.
        parts_a: (P,) for cases of many images: each one's share, in their order. They sum to the similarity. The maps
            are then (P, K, h, w), and `pairs` are those of the two images with the largest shares.
        parts_b: The same for `b`.
        images_a: For each of those its `number`, its `path`, its `slice` in that file, and a tile's `box`.
        images_b: The same for `b`.
        refinements: For a refined match, the share of the `marks` and of each concept. `parts_a` leave them out.
    """

    similarity: float
    subspaces: np.ndarray
    map_a: np.ndarray
    map_b: np.ndarray
    whole_a: float
    whole_b: float
    box_a: Box
    box_b: Box
    pairs: list[dict[str, Any]]
    subspace_names: list[str] = field(default_factory=list)
    findings: dict[str, dict[str, Any]] = field(default_factory=dict)
    parts_a: np.ndarray | None = None
    parts_b: np.ndarray | None = None
    images_a: list[dict[str, Any]] = field(default_factory=list)
    images_b: list[dict[str, Any]] = field(default_factory=list)
    refinements: dict[str, float] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """The explanation as `lookalike explain --json` prints it.

        Returns:
            The attributes by name, with arrays as nested lists.
        """
        return _listed({one.name: getattr(self, one.name) for one in fields(self)})


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _listed(own) for name, own in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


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
        pairs=strongest_pairs(a, b),
        subspace_names=a.subspaces.names,
        refinements=a.shift.shares(vector_b),
    )


def pair_shares(a: Spread, b: Spread) -> np.ndarray:
    """(cells of a, cells of b): what each pair of cells adds to the similarity. Cells are numbered row by row."""
    return a.parts.reshape(-1, a.parts.shape[2]) @ b.parts.reshape(-1, b.parts.shape[2]).T


def strongest_pairs(a: Spread, b: Spread) -> list[dict[str, Any]]:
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
