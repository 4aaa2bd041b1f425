"""The arguments that refine a search, as images."""

from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING

from lookalike.api.images import Images, as_queries
from lookalike.errors import LookalikeError
from lookalike.models.encoder import Encoder

if TYPE_CHECKING:
    from lookalike.gallery.refinement import Refinement

Concepts = Mapping[str, tuple[Images, float]]


def refinement_of(
    encoder: Encoder, more_like: Images | None, less_like: Images | None, concepts: Concepts | None
) -> "Refinement":
    from lookalike.commands.search import marked
    from lookalike.gallery.refinement import Concept, Marked, Refinement

    def examples(images: Images | None) -> list[Marked]:
        return [] if images is None else marked(encoder, as_queries(images, encoder.network.description.cases))

    concepts = {} if concepts is None else concepts
    if not isinstance(concepts, Mapping) or not all(map(_is_concept, concepts.values())):
        raise LookalikeError('Give each concept its examples and its strength, as in {"hair": ("examples/", 0.5)}.')
    named = [Concept(str(name), examples(images), float(strength)) for name, (images, strength) in concepts.items()]
    return Refinement(examples(more_like), examples(less_like), named)


def _is_concept(given: object) -> bool:
    return isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Real)
