"""Erasing images from a gallery and from the cache, so that no file of either holds anything that was made of them."""

from collections.abc import Sequence, Set
from pathlib import Path

from lookalike.data.cases.stack import files_of
from lookalike.data.split_file import split_samples
from lookalike.gallery import familiarity, validation
from lookalike.gallery.case import case_id
from lookalike.gallery.nearest import drop_index
from lookalike.gallery.store import Gallery
from lookalike.inference.encoder import Encoder
from lookalike.storage.atomic import remove, remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.run_caches import caches_holding
from lookalike.storage.run_folder import RunFolder


def erase(
    run: RunFolder,
    encoder: Encoder | None,
    paths: Set[str],
    digests: Set[str],
    cache: Cache,
    unlisted: Sequence[str] = (),
) -> None:
    """From the gallery, from `cache`, and from every other cache that the run has used.

    The caches also forget the `unlisted` files. The cases go last, so that after a kill they can still be found. Hold
    the run's lock, and call `build_index` next.
    """
    gallery = (
        Gallery(run.gallery, encoder.identity, with_withdrawn=True) if encoder and Gallery.exists(run.gallery) else None
    )
    samples = [one for one in split_samples(run.split, with_withdrawn=True) if str(one.path) in paths]
    # A file may have had another content when the run was trained.
    digests = digests | {one.digest for one in samples}
    # Other runs may have cached a case's images one by one.
    cases = [] if gallery is None else gallery.cases([case_id(path) for path in paths])
    files = [file for item in [one.input for one in samples] + [one.input for one in cases] for file in files_of(item)]
    for one in caches_holding(run, cache.folder) if paths or unlisted else ():
        one.forget(digests, [*map(Path, [*paths, *unlisted]), *files])
    if encoder is not None and gallery is not None:
        erase_cases(gallery, run, encoder, paths, digests)


def erase_cases(gallery: Gallery, run: RunFolder, encoder: Encoder, paths: Set[str], digests: Set[str]) -> None:
    """From the gallery alone."""
    remove_unfinished(run.gallery)
    if paths:
        # Its mean, and the index's centres, were computed from the cases.
        remove(run.gallery / familiarity.FILE)
        drop_index(gallery)
        validation.forget(run, encoder, digests)
    gallery.erase([case_id(path) for path in paths])
