"""Telling a gallery that its cases' files have moved."""

from dataclasses import replace

from lookalike.data.moved_images import Move
from lookalike.gallery import listing
from lookalike.gallery.case import GalleryCase
from lookalike.gallery.store import Gallery
from lookalike.gallery.updating import transactions


def move_cases(gallery: Gallery, move: Move) -> int:
    """Returns how many moved. They lose their stamps, so that the next `index` checks their content."""
    stored = {case.path: case for case in gallery.cases()}
    moving: list[tuple[str, GalleryCase]] = []
    for case in stored.values():
        if (path := str(move.image(case.path, case.digest))) != case.path:
            moved = replace(case, path=path, stamp="", sources=frozenset(str(move(one)) for one in case.sources))
            # The new place may have been indexed already, and then what was said of it there counts.
            if (there := stored.get(path, moved)).digest == case.digest:
                moving.append((case.id, listing.updated(moved, there)))
    for part in transactions(len(moving), len(stored)):
        ids, cases = zip(*moving[part], strict=True)
        gallery.put(cases, *gallery.contents(ids), replaced=ids)
    return len(moving)
