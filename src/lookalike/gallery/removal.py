"""Finding the images that a removal names, and erasing them from a gallery and the cache."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from lookalike.data.cases import files_of
from lookalike.data.dataset import Case
from lookalike.data.patients import key_mark, pseudonym
from lookalike.data.split_file import split_samples
from lookalike.errors import LookalikeError, some_of
from lookalike.gallery import upkeep
from lookalike.gallery.filters import groups_named
from lookalike.gallery.nearest import drop_index
from lookalike.gallery.store import Gallery, GalleryCase, case_id
from lookalike.inference.encoder import Encoder
from lookalike.io.files import absolute
from lookalike.io.slides import box_of
from lookalike.prediction import predictor
from lookalike.storage.atomic import remove, remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Withdrawal
from lookalike.storage.run_folder import RunFolder, caches_holding

# --- Which images of a run some groups and paths stand for, in its gallery and its split.


def find_withdrawal(
    groups: Sequence[str],
    paths: Sequence[str | Path],
    cases: Sequence[GalleryCase],
    samples: Sequence[Case],
    skipped: Iterable[str],
    begun: Withdrawal,
) -> Withdrawal:
    """`skipped` are files that the run knows by name only. What a killed command had `begun` is included."""
    images = [
        *samples,
        *(Case(Path(case.path), group=case.group, digest=case.digest, images=case.images) for case in cases),
    ]
    known_groups = {one.group for one in images}.union(begun.groups) - {""}
    known_paths = {str(one.path) for one in images}.union(skipped, begun.paths)
    found_groups = {name: groups_named(name, known_groups) for name in groups}
    found_paths = _paths_named(paths, known_paths, images)
    _refuse_unknown(found_groups, found_paths, known_groups, known_paths)

    chosen = set(begun.groups).union(*found_groups.values())
    named = {str(one.path) for one in images if one.group in chosen}.union(*found_paths.values())
    going = _with_copies(named.union(begun.paths), set(begun.digests), images)
    return Withdrawal(
        paths=sorted(named.union(begun.paths, (str(one.path) for one in going))),
        digests=sorted({one.digest for one in going}.union(begun.digests) - {""}),
        groups=sorted(chosen),
        copies=sorted({str(one.path) for one in going}.difference(named, begun.paths).union(begun.copies)),
        splits=begun.splits | {str(one.path): one.split for one in going if one.split},
    )


def _paths_named(paths: Sequence[str | Path], known: set[str], images: Sequence[Case]) -> dict[str, set[str]]:
    """The file need not exist, and may be named by way of another link to its folder.

    A case of many images is also named by any of its files and by their folder, and a tile by its slide.
    """
    names = [(Path(path), path) for path in known]
    for one in images if paths else ():
        files = files_of(one.input) if one.images else []
        wholes = {one.path.parent} if box_of(one.path) else {file.parent for file in files if files[1:]}
        names += [(name, str(one.path)) for name in (*files, *(wholes if len(wholes) == 1 else ()))]
    by_name = defaultdict(list)
    for name, meant in names:
        by_name[name.name].append((name, meant))
    return {
        str(path): {meant for name, meant in by_name[path.name] if os.path.realpath(name) == os.path.realpath(path)}
        for path in map(absolute, paths)
    }


def _refuse_unknown(
    groups: dict[str, set[str]], paths: dict[str, set[str]], known_groups: set[str], known_paths: set[str]
) -> None:
    ending = "Nothing was removed."
    if unknown := [repr(name) for name, found in groups.items() if not found]:
        marks = set(map(key_mark, known_groups)) - {None}
        if marks and key_mark(pseudonym("")) not in marks:
            fix = "Its patient ids were hashed with another key. Set LOOKALIKE_PATIENT_KEY to that key."
        else:
            fix = "Check the spelling." if known_groups else "It has no groups, so name the images with --case."
        raise LookalikeError(f"The run has no group {some_of(unknown)}, or no longer. {fix} {ending}")
    if unknown := [path for path, found in paths.items() if not found]:
        names = {Path(path).name for path in unknown}
        alike = sorted(path for path in known_paths if Path(path).name in names)
        fix = f"Give the path at which it was read, such as {some_of(alike, 3)}." if alike else "Check the path."
        raise LookalikeError(f"The run has no case {some_of(unknown)}, or no longer. {fix} {ending}")


def _with_copies(paths: set[str], digests: set[str], images: Sequence[Case]) -> list[Case]:
    """A path leads to all contents that it has had, and a content to all files that show that picture."""
    going: list[Case] = []
    while True:
        found = [one for one in images if str(one.path) in paths or {one.digest, one.duplicate_of} & digests]
        if len(found) == len(going):
            return going
        going = found
        paths = paths | {str(one.path) for one in found}
        digests = digests | {key for one in found for key in (one.digest, one.duplicate_of) if key}


# --- Erasing images from a gallery and from the cache, so that no file of either holds anything that was made of them.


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
        remove(run.gallery / predictor.FILE)
        drop_index(gallery)
        upkeep.forget(run, encoder, digests)
    gallery.erase([case_id(path) for path in paths])
