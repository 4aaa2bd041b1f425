"""Telling a run's validation and test images, and their copies, among other data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lookalike.console import muted
from lookalike.data.cache.survey import survey
from lookalike.data.cases.stack import files_of
from lookalike.data.checks.duplicates import mark_duplicates
from lookalike.data.dataset import Case, Dataset
from lookalike.data.images.tones import Window
from lookalike.storage.cache import Cache


def is_held_out(case: Case) -> bool:
    """Without labels nothing is scored, whatever split the data give."""
    return case.split in ("val", "test") and bool(case.label)


def held_out_among(cases: Sequence[Case], own: Sequence[Case], window: Window | None, cache: Cache) -> set[Path]:
    """The paths of those `cases` that the run held out, or that show the same picture as a held-out image.

    `own` are the cases of the run's split. Its training images are never among the result.
    """
    held_out = list(filter(is_held_out, own))
    if not held_out:
        return set()
    files = {file for case in held_out for file in (case.path, *files_of(case.input))}
    found = {one.path for one in cases if one.path in files or not files.isdisjoint(files_of(one.input))}
    known = found | {case.path for case in own}
    if not (new := [replace(case, label="") for case in cases if case.path not in known]):
        return found
    # The hashes still tell an identical file if the run's own files have moved.
    digests = {case.digest for case in held_out}
    are_cases = all(case.images for case in new)
    comparable = [replace(one, label="", duplicate_of="") for one in held_out if not one.images or are_cases]
    both = Dataset([*new, *(one for one in comparable if one.path.exists() or one.path.parent.is_file())])
    with muted():
        thumbnails = survey(both, window, cache).thumbnails
        if both.cases:
            mark_duplicates(both, thumbnails)
    pictures = {one.duplicate_of for one in both.cases if one.digest in digests} - {""}
    copies = {one.path for one in both.cases if one.digest in digests or one.duplicate_of in pictures}
    return found | (copies & {case.path for case in new})
