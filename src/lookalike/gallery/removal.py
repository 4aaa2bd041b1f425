"""Finding the images that a removal names, and erasing them from a gallery and the cache."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from lookalike.console import note
from lookalike.data.cases import files_of
from lookalike.data.dataset import Case
from lookalike.data.patients import key_mark, pseudonym
from lookalike.data.split_file import iter_split_cases
from lookalike.errors import LookalikeError, some_of
from lookalike.gallery import upkeep
from lookalike.gallery.filters import groups_named
from lookalike.gallery.nearest import drop_index
from lookalike.gallery.store import Gallery, GalleryCase, case_id
from lookalike.inference.encoder import Encoder
from lookalike.io.files import absolute
from lookalike.io.slides import box_of
from lookalike.io.video import seconds_of
from lookalike.prediction.familiarity import FAMILIARITY_FILE
from lookalike.storage.atomic import remove, remove_unfinished
from lookalike.storage.cache import Cache
from lookalike.storage.manifest import Withdrawal
from lookalike.storage.run_folder import RunFolder, caches_holding
from lookalike.storage.shared_cases import is_case_number, shared_among, shared_images


def find_withdrawal(
    run: RunFolder,
    groups: Sequence[str],
    paths: Sequence[str | Path],
    cases: Sequence[GalleryCase],
    samples: Sequence[Case],
    skipped: Iterable[str],
    begun: Withdrawal,
) -> Withdrawal:
    """Return all images that must be erased to remove the named groups and paths, including their copies.

    `cases` come from the gallery and `samples` from the run's split. `skipped` are unreadable files, which the run
    knows only by name. `begun` is the removal that a killed command left unfinished, and is included in the result.
    The images of shared copies are searched too, since the run may have dropped them after it was shared.
    """
    images = [
        *samples,
        *(Case(Path(case.path), group=case.group, digest=case.digest, images=case.images) for case in cases),
        *(Case(Path(path), group=group, digest=digest) for path, digest, group in shared_images(run)),
    ]
    known_groups = {image.group for image in images}.union(begun.groups) - {""}
    known_paths = {str(image.path) for image in images}.union(skipped, begun.paths)
    matched_groups = {name: groups_named(name, known_groups) for name in groups}
    matched_paths = _paths_named(paths, known_paths, images)
    if any(matched_paths.values()):
        # The owner sends the same numbers to everybody, and an older or a newer copy holds only some of them.
        absent = [path for path, matches in matched_paths.items() if not matches and is_case_number(Path(path).name)]
        matched_paths = {path: matches for path, matches in matched_paths.items() if path not in absent}
        if absent:
            note(f"This copy does not hold {some_of(Path(path).name for path in absent)}.")
    _refuse_unknown(matched_groups, matched_paths, known_groups, known_paths)

    chosen = set(begun.groups).union(*matched_groups.values())
    named = {str(image.path) for image in images if image.group in chosen}.union(*matched_paths.values())
    to_erase = _with_copies(named.union(begun.paths), set(begun.digests), images)
    all_paths = named.union(begun.paths, (str(image.path) for image in to_erase))
    digests = {image.digest for image in to_erase}.union(begun.digests) - {""}
    return Withdrawal(
        paths=sorted(all_paths),
        digests=sorted(digests),
        groups=sorted(chosen),
        copies=sorted({str(image.path) for image in to_erase}.difference(named, begun.paths).union(begun.copies)),
        splits=begun.splits | {str(image.path): image.split for image in to_erase if image.split},
        shared_as=sorted({*begun.shared_as, *shared_among(run, all_paths, digests)}),
    )


def _paths_named(paths: Sequence[str | Path], known: set[str], images: Sequence[Case]) -> dict[str, set[str]]:
    """Return, for each path that the user gave, the paths of the run's cases that it refers to.

    The file need not exist, and its path may lead through a symbolic link. A case of many images can also be named by
    any of its files or by their folder, and a tile or a frame by its slide or video.
    """
    names = [(Path(path), path) for path in known]
    for image in images if paths else ():
        files = files_of(image.input) if image.images else []
        is_piece = box_of(image.path) or seconds_of(image.path) is not None
        wholes = {image.path.parent} if is_piece else {file.parent for file in files if files[1:]}
        names += [(name, str(image.path)) for name in (*files, *(wholes if len(wholes) == 1 else ()))]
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
    if unknown := [repr(name) for name, matches in groups.items() if not matches]:
        key_marks = set(map(key_mark, known_groups)) - {None}
        if key_marks and key_mark(pseudonym("")) not in key_marks:
            fix = "Its patient ids were hashed with another key. Set LOOKALIKE_PATIENT_KEY to that key."
        else:
            fix = "Check the spelling." if known_groups else "It has no groups, so name the images with --case."
        raise LookalikeError(f"The run has no group {some_of(unknown)}, or it was removed earlier. {fix} {ending}")
    if unknown := [path for path, matches in paths.items() if not matches]:
        names = {Path(path).name for path in unknown}
        alike = sorted(path for path in known_paths if Path(path).name in names)
        fix = f"Give the path at which it was read, such as {some_of(alike, 3)}." if alike else "Check the path."
        raise LookalikeError(f"The run has no case {some_of(unknown)}, or it was removed earlier. {fix} {ending}")


def _with_copies(paths: set[str], digests: set[str], images: Sequence[Case]) -> list[Case]:
    """Return the images that have one of these paths or digests, together with all their copies.

    The search repeats until it finds no more, since a path leads to every content that the file has had, and a content
    leads to every file that shows the same picture.
    """
    to_erase: list[Case] = []
    while True:
        matched = [
            image for image in images if str(image.path) in paths or {image.digest, image.duplicate_of} & digests
        ]
        if len(matched) == len(to_erase):
            return to_erase
        to_erase = matched
        paths = paths | {str(image.path) for image in matched}
        digests = digests | {key for image in matched for key in (image.digest, image.duplicate_of) if key}


def erase(
    run: RunFolder,
    encoder: Encoder | None,
    paths: Set[str],
    digests: Set[str],
    cache: Cache,
    unlisted: Sequence[str] = (),
) -> None:
    """Erase everything that was made from these images from the gallery, from `cache` and from the run's other caches.

    The caches also forget the `unlisted` files. The gallery's cases are erased last, so that a killed command can still
    find them when it is repeated. The caller must hold the run's lock, and call `build_index` afterwards.
    """
    gallery = (
        Gallery(run.gallery, encoder.identity, with_withdrawn=True) if encoder and Gallery.exists(run.gallery) else None
    )
    split_cases = [case for case in iter_split_cases(run.split, with_withdrawn=True) if str(case.path) in paths]
    # A file may have had another content when the run was trained.
    digests = digests | {case.digest for case in split_cases}
    # Other runs may have cached a case's images one by one.
    cases = [] if gallery is None else gallery.cases([case_id(path) for path in paths])
    files = [
        file
        for item in [case.input for case in split_cases] + [case.input for case in cases]
        for file in files_of(item)
    ]
    for used_cache in caches_holding(run, cache.folder) if paths or unlisted else ():
        used_cache.forget(digests, [*map(Path, [*paths, *unlisted]), *files])
    if encoder is not None and gallery is not None:
        erase_cases(gallery, run, encoder, paths, digests)


def erase_cases(gallery: Gallery, run: RunFolder, encoder: Encoder, paths: Set[str], digests: Set[str]) -> None:
    """Erase these images from the gallery and the files beside it, but not from any cache."""
    remove_unfinished(run.gallery)
    if paths:
        # The test for unfamiliar queries and the index's centres were computed from the erased cases, so both go too.
        remove(run.gallery / FAMILIARITY_FILE)
        drop_index(gallery)
        upkeep.forget_validation_images(run, encoder, digests)
    gallery.erase([case_id(path) for path in paths])
