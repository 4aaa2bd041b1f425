"""Sorting DICOM slices into stacks, each of one orientation, pixel size, contrast and time point.

This is done here, and not by dcm2niix or SimpleITK, because a series must be read one slice at a time, and each slice
must stay linked to its file.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from lookalike.io.dicom.slices import Slice
from lookalike.io.faults import NOT_AN_IMAGE
from lookalike.io.grey_scales import ScanRules

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)
Stack = list[Slice]

SAME_PLACE = 0.01
"""Positions that differ by at most this many millimetres count as equal."""
FEWEST_SLICES = 3
"""Fewer slices than this are single pictures, and not a volume."""
_INSTANCE_NUMBER = 3  # Its place in `Slice.order`.
_SAME_DIRECTION, _MOST_MILLIMETRES_OFF_THE_LINE = 0.01, 1
# Pixel sizes that differ by less than this share are one size, rounded in two ways.
_SAME_SPACING = 0.01
_RETAKEN, _REFERENCE = f"{NOT_AN_IMAGE}a slice that was taken again", f"{NOT_AN_IMAGE}a reference picture of a series"


def stacks_of(slices: Iterable[Slice], skipped: dict[str, str], rules: ScanRules) -> list[Stack]:
    """Sort slices into stacks, in an order that does not depend on the files' names.

    Files that belong to a series but to none of its volumes are added to `skipped`, with the reason.
    """
    slices = slices if rules == "0.2" else _with_one_patient_for_a_series(slices)
    by_kind, stacks = _grouped(slices, lambda slice_: slice_.kind), list[Stack]()
    for kind in sorted(by_kind):
        alike = sorted(by_kind[kind], key=lambda slice_: slice_.order)
        stacks += [[slice_] for slice_ in alike if slice_.is_mosaic]
        for parallel in _by_plane([slice_ for slice_ in alike if not slice_.is_mosaic], rules):
            for same_contrast in _by_contrast(parallel):
                stacks += _by_time(same_contrast if rules == "0.2" else _without_retakes(same_contrast, skipped))
    if rules == "0.2":
        return stacks
    stacks = _joined(stacks, _key_within_series, _in_stated_order)
    return _joined(_without_references(stacks, skipped), _key_across_series, _along_a_line)


def depths_of(slices: Stack) -> np.ndarray:
    """Return the position of each slice along the normal of the slices' plane, in millimetres."""
    return np.array([slice_.position for slice_ in slices]) @ np.cross(*np.reshape(slices[0].directions or (), (2, 3)))


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _with_one_patient_for_a_series(slices: Iterable[Slice]) -> Iterator[Slice]:
    """Ignore the patient ids of a series in which an anonymiser gave each slice another one.

    The slices must be numbered without gaps in the order of their positions. Key slices of different patients, to which
    an anonymiser gave one series id, are not.
    """
    for series in _grouped(slices, lambda slice_: (slice_.kind._replace(patient=""), slice_.path.parent)).values():
        if 1 < len({slice_.kind.patient for slice_ in series}) == len(series) == len(places := _places(series)):
            steps = set(np.diff([series[index].order[_INSTANCE_NUMBER] for (index,) in places]).tolist())
            if steps in ({1}, {-1}):
                series = [replace(slice_, kind=slice_.kind._replace(patient="")) for slice_ in series]
        yield from series


def _places(slices: Stack) -> list[list[int]]:
    """Return the indices of the slices at each position, in the order of the positions."""
    if not slices[0].position:
        return [list(range(len(slices)))]
    order = np.argsort(depths := depths_of(slices), kind="stable")
    return [sorted(same.tolist()) for same in np.split(order, np.flatnonzero(np.diff(depths[order]) > SAME_PLACE) + 1)]


def _are_parallel(first: Slice, second: Slice) -> bool:
    return np.allclose(first.directions or 0, second.directions or 0, atol=_SAME_DIRECTION)


def _have_same_spacing(first: Slice, second: Slice) -> bool:
    return all(math.isclose(*pair, rel_tol=_SAME_SPACING) for pair in zip(first.spacing, second.spacing, strict=True))


def _by_plane(slices: Stack, rules: ScanRules) -> list[Stack]:
    """Split slices into groups that have the same orientation and the same size of pixels."""
    groups: list[Stack] = []
    for slice_ in sorted(slices, key=lambda slice_: (slice_.directions or (), slice_.order)):
        alike = (
            group
            for group in groups
            if _are_parallel(group[0], slice_) and (rules == "0.2" or _have_same_spacing(group[0], slice_))
        )
        if (group := next(alike, None)) is None:
            groups.append([slice_])
        else:
            group.append(slice_)
    return [sorted(group, key=lambda slice_: slice_.order) for group in groups]


def _by_contrast(slices: Stack) -> list[Stack]:
    """Split parallel slices by their contrast, such as the b-value, if each part covers most of the positions.

    Some scanners vary these tags from slice to slice, so they do not always tell volumes apart.
    """
    count, stacks = len(_places(slices)), [slices]
    for field in range(len(slices[0].contrast)) if 1 < count < len(slices) else ():
        groups = [_grouped(stack, lambda slice_: slice_.contrast[field]) for stack in stacks]  # noqa: B023
        parted = [group[key] for group in groups for key in sorted(group)]
        if all(2 * len(_places(stack)) > count for stack in parted):
            stacks = parted
    return stacks


def _without_retakes(slices: Stack, skipped: dict[str, str]) -> Stack:
    """Keep only the latest slice at each position, if too few positions repeat for the repeats to be another volume."""
    places = _places(slices)
    if len(places) < FEWEST_SLICES or 2 * sum(len(same) > 1 for same in places) >= len(places):
        return slices
    earlier = [slices[index] for same in places for index in same[:-1]]
    skipped |= {str(slice_.path): _RETAKEN for slice_ in earlier if slice_.frame is None}
    return [slices[index] for index in sorted(same[-1] for same in places)]


def _by_time(slices: Stack) -> Iterator[Stack]:
    """Split parallel slices, which are sorted by time, into one volume for each time point, each ordered by position.

    If positions repeat, the earliest slice at each position goes into the first volume, the next into the second, and
    so on. If all slices have the same position, they are one loop.
    """
    if len(places := _places(slices)) == 1:
        yield slices
        return
    volume_count = max(map(len, places))
    # Prefer a tag that identifies the time points, since it also shows which time point lacks a slice.
    for tag in range(3):
        times_by_place = [[slices[index].order[tag] for index in same] for same in places]
        if len(set().union(*times_by_place)) == volume_count and all(len(set(at)) == len(at) for at in times_by_place):
            by_time = _grouped((slices[index] for same in places for index in same), lambda slice_: slice_.order[tag])  # noqa: B023
            yield from (by_time[time] for time in sorted(by_time))
            return
    for volume in range(volume_count):
        yield [slices[same[volume]] for same in places if volume < len(same)]


def _is_lone(stack: Stack) -> bool:
    """Return whether the stack is a single file that holds one picture."""
    return len(stack) == 1 and stack[0].frame is None and not stack[0].is_mosaic


def _joined(stacks: list[Stack], key: Callable[[Slice], Hashable], join: Callable[[Stack], list[Stack]]) -> list[Stack]:
    """Replace lone CT, MR or PET slices with the same `key` by the stacks that `join` makes of them, if any."""
    lone = [place for place, stack in enumerate(stacks) if _is_lone(stack) and stack[0].is_tomographic]
    replacements: dict[int, list[Stack]] = {}
    for places in _grouped(lone, lambda place: key(stacks[place][0])).values():
        if len(places) >= FEWEST_SLICES and (joined := join([stacks[place][0] for place in places])):
            replacements |= {place: [] for place in places} | {places[0]: joined}
    return [new for place, stack in enumerate(stacks) for new in replacements.get(place, [stack])]


def _key_within_series(slice_: Slice) -> Hashable:
    return slice_.kind._replace(file=()), slice_.path.parent


def _in_stated_order(slices: Stack) -> list[Stack]:
    """Stack slices that have no positions, or no common orientation, by their location or else by their number."""
    for place_of in (lambda slice_: () if slice_.position else slice_.location, lambda slice_: slice_.order):
        if len({place_of(slice_) for slice_ in slices} - {()}) == len(slices):
            return [[replace(slice_, position=None, directions=None) for slice_ in sorted(slices, key=place_of)]]
    return []


def _key_across_series(slice_: Slice) -> Hashable:
    return slice_.kind._replace(series=""), slice_.path.parent


def _along_a_line(slices: Stack) -> list[Stack]:
    """Stack slices to each of which an anonymiser gave another series id, if they are parallel and lie along a line."""
    first = slices[0]
    if not (first.position and all(_are_parallel(first, one) and _have_same_spacing(first, one) for one in slices)):
        return []
    positions = np.array([slice_.position for slice_ in slices])
    centred = positions - positions.mean(axis=0)
    off_the_line = centred @ np.linalg.svd(centred, full_matrices=False)[2][1:].T
    stacks = [
        stack for alike in _by_contrast(sorted(slices, key=lambda slice_: slice_.order)) for stack in _by_time(alike)
    ]
    are_volumes = all(len(_places(stack)) >= FEWEST_SLICES for stack in stacks)
    # Without a patient's id, repeated positions more probably belong to other patients than to other time points.
    is_one_scan = len(stacks) == 1 or slices[0].kind.patient
    return (
        stacks if are_volumes and is_one_scan and np.abs(off_the_line).max() <= _MOST_MILLIMETRES_OFF_THE_LINE else []
    )


def _without_references(stacks: list[Stack], skipped: dict[str, str]) -> list[Stack]:
    """Drop the lone pictures that a series holds beside a volume, such as one that shows where a reformat was cut."""
    kept = []
    for series in _grouped(stacks, lambda stack: (stack[0].kind.series, stack[0].kind.patient)).values():
        slices = sum(len(stack) for stack in series if len(stack) >= FEWEST_SLICES and stack[0].position)
        if slices > sum(map(_is_lone, series)):
            skipped |= {str(stack[0].path): _REFERENCE for stack in series if _is_lone(stack)}
            series = [stack for stack in series if not _is_lone(stack)]
        kept += series
    return kept
