"""Erasing images from a gallery and from the cache, so that no file of either holds anything that was made of them."""

from collections.abc import Set
from pathlib import Path

from lookalike.data.split_file import read_split
from lookalike.gallery import familiarity, validation
from lookalike.gallery.case import case_id
from lookalike.gallery.nearest import drop_index
from lookalike.gallery.store import Gallery
from lookalike.models.encoder import Encoder
from lookalike.storage.atomic import remove, remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.run_folder import RunFolder


def erase(run: RunFolder, encoder: Encoder | None, paths: Set[str], digests: Set[str], cache: Cache) -> None:
    """The cases go last, so that after a kill they can still be found. Hold the lock, and call `build_index` next."""
    # A file may have had another content when the run was trained.
    digests = digests | {one.digest for one in read_split(run.split).samples if str(one.path) in paths}
    cache.forget(digests, [Path(path) for path in paths])
    if encoder is None or not Gallery.exists(run.gallery):
        return
    gallery = Gallery(run.gallery, encoder.identity)
    remove_unfinished(run.gallery)
    if paths:
        # Its mean, and the index's centres, were computed from the cases.
        remove(run.gallery / familiarity.FILE)
        drop_index(gallery)
        validation.forget(run, encoder, digests)
    gallery.erase([case_id(path) for path in paths])
