"""Telling a gallery that its cases' files have moved."""

from dataclasses import replace

from lookalike.data.moved_images import Move
from lookalike.gallery.store import Gallery
from lookalike.gallery.updating import transactions


def move_cases(gallery: Gallery, move: Move) -> int:
    """Returns how many moved. They lose their stamps, so that the next `index` checks their content."""
    moving = [case for case in gallery.cases() if str(move(case.path)) != case.path]
    for cases in (moving[part] for part in transactions(len(moving), len(gallery))):
        ids = [case.id for case in cases]
        moved = [
            replace(
                case, path=str(move(case.path)), stamp="", sources=frozenset(str(move(one)) for one in case.sources)
            )
            for case in cases
        ]
        gallery.put(moved, *gallery.contents(ids), replaced=ids)
    return len(moving)
