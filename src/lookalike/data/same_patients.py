"""Whether an id in new data and the same id in a run mean one patient.

A record number or a UID does. But every clinic has a patient 17, so a running number needs further evidence: that the
new files lie among the run's, or that some id shows the same picture in both.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from lookalike.console import muted, warn
from lookalike.data.dataset import Case, Dataset
from lookalike.data.patients import with_known_groups
from lookalike.errors import some_of


def apart_from_strangers(known: Sequence[Case], other: Dataset) -> list[Case]:
    """A run's `known` samples, with new names for the groups that only happen to have an id of the `other` data."""
    strangers = _coinciding_groups(known, other)
    if strangers and other.same_patients is None:
        other.warn(
            f"{len(strangers):,} of these ids also occur in the run. They are running numbers in another folder, and "
            "no picture is shared, so they count as other patients. If they are the same patients, these metrics are "
            "too high: pass --same-patients."
        )
    return [replace(one, group=f"{one.group} of the run") if one.group in strangers else one for one in known]


def share_a_patients_picture(known: Iterable[Case], new: Iterable[Case]) -> bool:
    """Whether a picture, or a near copy of it, has the same id on both sides."""

    def pairs(cases: Iterable[Case]) -> set[tuple[str, str]]:
        return {(one.group, key) for one in cases for key in (one.digest, one.duplicate_of) if one.group and key}

    return not pairs(known).isdisjoint(pairs(new))


def warn_of_equal_ids(known: Sequence[Case], added: Dataset) -> None:
    """For data that are `added` to a gallery. Equal ids stay one group there, so that a removal misses no image."""
    with muted():
        known = with_known_groups(known, added.cases)
    if doubtful := _coinciding_groups(known, added):
        warn(
            f"{len(doubtful):,} of these ids also occur in the run, and are running numbers in another folder. "
            "`remove --group` and --exclude-group will take each for one patient. If they are other patients, give "
            "them other ids in a table, as by putting the clinic's name in front, and index that table."
        )


def warn_of_mixed_groups(groups: Collection[str], cases: Iterable[tuple[str, Collection[str]]]) -> None:
    """For `groups` that are to be removed. Each of the `cases` is a group, and the tables or folders that listed it."""
    listings = defaultdict(set)
    for group, sources in cases:
        if group in groups:
            listings[group].add(frozenset(sources))
    for of_group in listings.values():
        if len(of_group) > 1 and not frozenset.intersection(*of_group):
            warn(
                f"The images of one group came from several sources: {some_of(sorted(frozenset().union(*of_group)))}. "
                "If those only happen to use the same id, another patient's images are among these. To remove one "
                "patient alone, name the images with --case. `index` adds images back."
            )


def _coinciding_groups(known: Sequence[Case], other: Dataset) -> set[str]:
    shared = {one.group for one in known} & {one.group for one in other.cases} - {""}
    if other.same_patients is not None:
        return set() if other.same_patients else shared
    if not shared or share_a_patients_picture(known, other.cases):
        return set()
    folders = {one.path.parent for one in known}
    holding_all = set.intersection(*({folder, *folder.parents} for folder in folders))
    root = max(holding_all, key=lambda folder: len(folder.parts), default=None)
    lie_among_them = root and any(one.path.is_relative_to(root) for one in other.cases)
    return set() if lie_among_them else shared & other.running_numbers
