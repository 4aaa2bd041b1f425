"""The size of the embedding, and its subspaces at the start."""

from typing import Any

from lookalike.errors import LookalikeError
from lookalike.models.heads import HEADS
from lookalike.objectives import OBJECTIVES
from lookalike.planning.config import Config, EmbeddingSettings

_DIMS, _DIMS_PER_CLASS = (128, 256, 512), 4
MOST_APPEARANCE_DIMS = 128


def choose_embedding(request: Config, objective_options: Any, class_count: int) -> tuple[EmbeddingSettings, list[int]]:
    """Also returns the size of each trained subspace."""
    asked, name = request.embedding, request.objective["name"]
    needed = OBJECTIVES[name].subspace_count(objective_options, class_count)
    if needed and asked.subspaces not in (None, needed):
        raise LookalikeError(f"The {name} objective needs {needed} subspaces, not {asked.subspaces}. Omit --subspaces.")
    # Room for a direction to each class, and for the differences within it.
    wanted = _DIMS_PER_CLASS * class_count if request.recipe == "default" else 0
    usual = next((dim for dim in _DIMS if dim >= wanted), _DIMS[-1]) + MOST_APPEARANCE_DIMS * bool(asked.appearance)
    dim, count = asked.dim or usual, asked.subspaces or needed or 1
    chosen = EmbeddingSettings(dim=dim, subspaces=count, appearance=asked.appearance if dim >= 4 * count else 0)
    size, spare = divmod(dim - appearance_dim(chosen), count)
    if size < 2:
        raise LookalikeError(f"{dim} dimensions are too few for {count} subspaces. Raise --dim.")
    # A diversity loss compares subspaces, in a user's objective too.
    if HEADS[request.head["name"]].equal_sizes or getattr(objective_options, "diversity", None):
        spare = 0
    return chosen, [size + (index < spare) for index in range(count)]


def appearance_dim(settings: EmbeddingSettings) -> int:
    return min(MOST_APPEARANCE_DIMS, (settings.dim or 0) // 2) if settings.appearance else 0
