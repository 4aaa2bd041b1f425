"""Telling a run's validation and test images, and their copies, among other data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lookalike.console import muted
from lookalike.data.cache.survey import survey
from lookalike.data.cases.stack import files_of
from lookalike.data.checks.duplicates import mark_duplicates
from lookalike.data.dataset import Dataset, Sample
from lookalike.data.images.tones import Window
from lookalike.storage.cache import Cache


def is_held_out(sample: Sample) -> bool:
    """Without labels nothing is scored, whatever split the data give."""
    return sample.split in ("val", "test") and bool(sample.label)


def held_out_among(samples: Sequence[Sample], own: Sequence[Sample], window: Window | None, cache: Cache) -> set[Path]:
    """The paths of those `samples` that the run held out, or that show the same picture as a held-out image.

    `own` are the samples of the run's split. Its training images are never among the result.
    """
    held_out = list(filter(is_held_out, own))
    if not held_out:
        return set()
    files = {file for sample in held_out for file in (sample.path, *files_of(sample.item))}
    found = {one.path for one in samples if one.path in files or not files.isdisjoint(files_of(one.item))}
    known = found | {sample.path for sample in own}
    if not (new := [replace(sample, label="") for sample in samples if sample.path not in known]):
        return found
    # The hashes still tell an identical file if the run's own files have moved.
    digests = {sample.digest for sample in held_out}
    are_cases = all(sample.images for sample in new)
    comparable = [replace(one, label="", duplicate_of="") for one in held_out if not one.images or are_cases]
    both = Dataset([*new, *(one for one in comparable if one.path.exists() or one.path.parent.is_file())])
    with muted():
        thumbnails = survey(both, window, cache).thumbnails
        if both.samples:
            mark_duplicates(both, thumbnails)
    pictures = {one.duplicate_of for one in both.samples if one.digest in digests} - {""}
    copies = {one.path for one in both.samples if one.digest in digests or one.duplicate_of in pictures}
    return found | (copies & {sample.path for sample in new})
