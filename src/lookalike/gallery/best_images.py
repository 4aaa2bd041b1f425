"""Which images of a found case a match rests on."""

from pathlib import Path
from typing import Any

import numpy as np

from lookalike.inference.encoded import Parts
from lookalike.inference.subspaces import Subspaces

_MOST_NAMED = 5


def best_images(
    case: Path, parts: Parts, query: np.ndarray, subspaces: Subspaces, is_one_image: bool
) -> list[dict[str, Any]]:
    """`query` is the vector that was searched by. One image asks for its like, and a case for the largest share."""
    shares, squares = subspaces.sums(parts.vectors * query), subspaces.sums(parts.vectors**2)
    similarities = (shares * np.sqrt(np.array(subspaces.weights) / np.maximum(squares, 1e-24))).sum(axis=1)
    ranks = np.where(squares.any(axis=1), similarities if is_one_image else shares.sum(axis=1), -np.inf)
    return [
        parts.described(case, number)
        | {"share": float(shares[number].sum()), "similarity": float(similarities[number])}
        for number in np.argsort(-ranks, kind="stable")[:_MOST_NAMED].tolist()
        if ranks[number] > -np.inf
    ]
