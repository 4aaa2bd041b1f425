"""Steering a search by marked examples. Each kind of mark adds a vector to the query, so a score stays a plain sum."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lookalike.errors import LookalikeError, Message
from lookalike.explain import Shift
from lookalike.gallery.finder import Finder

MARKS = "marks"
_MOST_EXAMPLES, _MOST_CONCEPTS = 200, 20
# Chosen on validation queries, as benchmarks/feedback.py makes them.
_LIFT, _PENALTY = 2, 0.3


@dataclass(frozen=True)
class Marked:
    """An image that need not be in the gallery."""

    vector: np.ndarray
    digest: str = ""


Example = str | Marked
"""A case's id, or an image."""


@dataclass(frozen=True)
class Concept:
    name: str
    examples: Sequence[Example]
    strength: float = 0.5


@dataclass(frozen=True)
class Refinement:
    more_like: Sequence[Example] = ()
    less_like: Sequence[Example] = ()
    concepts: Sequence[Concept] = ()

    def __post_init__(self) -> None:
        names = [concept.name for concept in self.concepts]
        if len(names) > _MOST_CONCEPTS or len({MARKS, *names}) <= len(names):
            limit = f"A search takes up to {_MOST_CONCEPTS} concepts"
            raise LookalikeError(Message(f"{limit}, each with a name of its own, and none called {MARKS}."))
        check_example_count(max(map(len, self._lists)))
        if empty := [concept.name for concept in self.concepts if not concept.examples]:
            raise LookalikeError(Message("A concept needs at least one example.", empty))
        if strays := [concept.name for concept in self.concepts if not -1 <= concept.strength <= 1]:
            raise LookalikeError(Message("A concept's strength lies between -1 and 1, such as 0.5.", strays))

    def __bool__(self) -> bool:
        return bool(self.more_like or self.less_like or any(concept.strength for concept in self.concepts))

    @property
    def unwanted(self) -> list[tuple[str, str]]:
        """A field and a value for each case that must not come back. A concept's examples would lead every search."""
        examples = [*self.less_like, *(one for own in self.concepts if own.strength > 0 for one in own.examples)]
        return [("id", one) if isinstance(one, str) else ("digest", one.digest) for one in examples]

    def shift(self, query: np.ndarray, scales: np.ndarray, finder: Finder) -> Shift:
        """`scales` (D,) bring a stored vector to the subspaces' shares, which `query` already has."""
        stored = finder.vectors([one for own in self._lists for one in own if isinstance(one, str)])

        def vectors(examples: Sequence[Example]) -> np.ndarray:
            rows = [stored[one] if isinstance(one, str) else one.vector for one in examples]
            return np.reshape(rows, (-1, len(scales))) * scales

        terms, mean = {}, finder.mean * scales
        if self.more_like or self.less_like:
            terms[MARKS] = feedback(query, vectors(self.more_like), vectors(self.less_like), mean)
        for concept in self.concepts:
            terms[concept.name] = concept.strength * direction_of(vectors(concept.examples), mean)
        return Shift.to_unit_length(query, terms)

    @property
    def _lists(self) -> list[Sequence[Example]]:
        return [self.more_like, self.less_like, *(concept.examples for concept in self.concepts)]


def check_example_count(count: int) -> None:
    if count > _MOST_EXAMPLES:
        raise LookalikeError(Message(f"Mark at most {_MOST_EXAMPLES} examples of each kind. A few are enough."))


def feedback(query: np.ndarray, more: np.ndarray, less: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """A small shift (ridge regression) that lifts the query and `more` (N, D), and gives `less` an average score.

    Subtracting `less` outright, as Rocchio does, would take most of the query along, since they are its neighbours.
    """
    examples = np.vstack([query, more, less]).astype(np.float64) - mean
    targets = np.repeat([_LIFT, 0], [1 + len(more), len(less)])
    gram = examples @ examples.T + _PENALTY * np.eye(len(examples))
    return examples.T @ np.linalg.solve(gram, targets - examples @ query)


def direction_of(examples: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """What sets examples (N, D) apart from the gallery."""
    direction = examples.mean(axis=0) - mean
    return direction / max(float(np.linalg.norm(direction)), 1e-6)
