"""Refining a search with more-like and less-like marks, and with concepts.

The marks add one vector to the query and each concept adds another, so a refined similarity is still a sum that can be
explained exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lookalike.errors import LookalikeError, Message
from lookalike.explain import Shift
from lookalike.gallery.finder import Finder

MARKS = "marks"
_MOST_EXAMPLES, _MOST_CONCEPTS = 200, 20
# The target score and the ridge penalty of `feedback`, which were chosen on validation queries with
# benchmarks/feedback.py.
_LIFT, _PENALTY = 2, 0.3


@dataclass(frozen=True)
class Marked:
    """An example image that is given by its embedding and digest, and so need not be in the gallery."""

    vector: np.ndarray
    digest: str = ""


Example = str | Marked
"""An example for a refinement: either the id of a gallery case, or an embedded image."""


@dataclass(frozen=True)
class Concept:
    """A named trait that is shown by example images. A positive strength steers towards it, and a negative one away."""

    name: str
    examples: Sequence[Example]
    strength: float = 0.5


@dataclass(frozen=True)
class Refinement:
    """The examples that steer one search: cases to find more like, cases to find less like, and concepts."""

    more_like: Sequence[Example] = ()
    less_like: Sequence[Example] = ()
    concepts: Sequence[Concept] = ()

    def __post_init__(self) -> None:
        names = [concept.name for concept in self.concepts]
        if len(names) > _MOST_CONCEPTS or len({MARKS, *names}) <= len(names):
            limit = f"A search takes up to {_MOST_CONCEPTS} concepts"
            raise LookalikeError(Message(f"{limit}, whose names must all differ and must not be {MARKS}."))
        check_example_count(max(map(len, self._lists)))
        if empty := [concept.name for concept in self.concepts if not concept.examples]:
            raise LookalikeError(Message("A concept needs at least one example.", empty))
        if invalid := [concept.name for concept in self.concepts if not -1 <= concept.strength <= 1]:
            raise LookalikeError(Message("A concept's strength must lie between -1 and 1, such as 0.5.", invalid))

    def __bool__(self) -> bool:
        return bool(self.more_like or self.less_like or any(concept.strength for concept in self.concepts))

    @property
    def unwanted(self) -> list[tuple[str, str]]:
        """The (field, value) pairs that identify the cases to leave out of the results.

        These are the less-like examples, and the examples of each positive concept, which would otherwise top every
        search.
        """
        examples = [*self.less_like]
        examples += [example for concept in self.concepts if concept.strength > 0 for example in concept.examples]
        return [("id", example) if isinstance(example, str) else ("digest", example.digest) for example in examples]

    def shift(self, query: np.ndarray, scales: np.ndarray, finder: Finder) -> Shift:
        """Return the vectors that the marks and the concepts add to the query.

        `scales` (D,) rescale a stored vector to the subspace weights of this search. `query` is already rescaled.
        """
        stored = finder.vectors(
            [example for examples in self._lists for example in examples if isinstance(example, str)]
        )

        def vectors(examples: Sequence[Example]) -> np.ndarray:
            rows = [stored[example] if isinstance(example, str) else example.vector for example in examples]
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
        raise LookalikeError(
            Message(f"Give at most {_MOST_EXAMPLES} examples for more-like, less-like or a concept. A few are enough.")
        )


def feedback(query: np.ndarray, more: np.ndarray, less: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return a small shift of the query that raises the scores of `more` and gives `less` an average score.

    `more` and `less` are (N, D), and the shift is found by ridge regression. Simply subtracting `less`, as Rocchio's
    method does, would remove most of the query too, since the marked cases are its neighbours.
    """
    examples = np.vstack([query, more, less]).astype(np.float64) - mean
    targets = np.repeat([_LIFT, 0], [1 + len(more), len(less)])
    gram = examples @ examples.T + _PENALTY * np.eye(len(examples))
    return examples.T @ np.linalg.solve(gram, targets - examples @ query)


def direction_of(examples: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the unit vector that points from the gallery's mean to the mean of the examples (N, D)."""
    direction = examples.mean(axis=0) - mean
    return direction / max(float(np.linalg.norm(direction)), 1e-6)
