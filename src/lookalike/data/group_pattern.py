"""Groups that stand in the files' names: taken from there by a pattern, or suspected there."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from lookalike.console import note
from lookalike.data.dataset import Dataset
from lookalike.errors import LookalikeError

_USUAL_PATTERNS = (
    r"([^/]*?\d{3,})[^/]*$",  # 9003175L.jpg, P0042_scan2.png
    r"([^/\d]*\d+)[-_ ][^/]*$",  # 7_left.jpg
    r"^(.+)/[^/]+$",  # A folder for each patient.
)
_FEWEST_GROUPS, _LEAST_SHARE_IN_GROUPS = 5, 0.3


def group_by_pattern(dataset: Dataset, pattern: str, root: Path) -> None:
    """A file that it does not match keeps the group that it had."""
    groups = _captures(dataset, pattern, root)
    if not any(groups):
        example = _below(dataset.samples[0].path, root)
        raise LookalikeError(f"--group-pattern {pattern} matches none of the paths, such as {example}. Correct it.")
    if missed := [one.path.name for one, group in zip(dataset.samples, groups, strict=True) if not group]:
        dataset.warn(f"{len(missed):,} files do not match --group-pattern, and are not kept with their group.", missed)
    found = {group: one for one, group in zip(dataset.samples, groups, strict=True) if group}
    group, sample = next(iter(found.items()))
    note(f"--group-pattern makes {len(found):,} groups, such as {group} for {_below(sample.path, root)}.")
    if len(found) == len(groups) - len(missed) > 1:
        dataset.warn("--group-pattern gives each image a group of its own. Put its brackets round the patient alone.")
    elif len(found) <= len(dataset.classes()) < len(dataset) / 2:
        dataset.warn("--group-pattern gives no more groups than there are classes. It may have caught a folder's name.")
    dataset.samples = [replace(one, group=own or one.group) for one, own in zip(dataset.samples, groups, strict=True)]
    dataset.has_group_column = True


def matches_all(dataset: Dataset, pattern: str, root: Path) -> bool:
    return all(_captures(dataset, pattern, root))


def suggest_pattern(dataset: Dataset, root: Path) -> None:
    fewest = max(_FEWEST_GROUPS, 2 * len({(one.label, one.split) for one in dataset.samples}))
    for pattern in _USUAL_PATTERNS:
        # Names, and not files: each class's folder may have its own 001.png.
        members: dict[str, dict[str, Path]] = defaultdict(dict)
        for sample, group in zip(dataset.samples, _captures(dataset, pattern, root), strict=True):
            members[group][sample.path.stem] = sample.path
        shared = [list(own.values()) for group, own in members.items() if group and len(own) > 1]
        if len(shared) >= fewest and sum(map(len, shared)) >= _LEAST_SHARE_IN_GROUPS * len(dataset):
            dataset.warn(
                f"No groups were given, but the files' names suggest {len(shared):,} patients with several images "
                f"each, so a leak would go unseen. If that is so, pass --group-pattern '{pattern}', which joins files.",
                (" + ".join(_below(path, root) for path in paths[:2]) for paths in shared),
                limit=2,
            )
            return


def _captures(dataset: Dataset, pattern: str, root: Path) -> list[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise LookalikeError(f"--group-pattern {pattern} is no regular expression: {error}. Correct it.") from error
    if not compiled.groups:
        raise LookalikeError(rf"--group-pattern {pattern} needs brackets round the group's part, as in (\d+)[LR].")
    matches = (compiled.search(_below(sample.path, root)) for sample in dataset.samples)
    return [(match and match[1]) or "" for match in matches]


def _below(path: Path, root: Path) -> str:
    """A table may list images beside its own folder. The folders that both share never count."""
    shared = next((place for place, (a, b) in enumerate(zip_longest(path.parts, root.parts)) if a != b), 0)
    return "/".join(path.parts[shared:]) if shared else path.as_posix()
