"""Groups that stand in the files' names: taken from there by a pattern, or found there."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from lookalike.console import note
from lookalike.data.dataset import Dataset, Sample
from lookalike.errors import LookalikeError

_NAME_PATTERNS = (
    r"([^/]*?\d{3,})[^/]*$",  # 9003175L.jpg, P0042_scan2.png
    r"([^/\d]*\d+)[-_ ][^/]*$",  # 7_left.jpg
)
_FOLDER_PATTERNS = tuple(rf"^(?:[^/]+/){{{depth}}}([^/]+)/" for depth in range(6))  # A folder for each patient.
_PORTION = re.compile(r"(.*[-_ ])?(part|batch|fold|chunk|shard|images?|imgs?|class)[-_ ]?\d+", re.IGNORECASE)
_FEWEST_GROUPS, _LEAST_SHARE_IN_GROUPS = 5, 0.3
_GROUPS_PER_CLASS, _GROUPS_PER_CLASS_WITHOUT_DIGITS = 2, 6
"""Names without digits are more often those of subclasses than of patients, so there must be more of them."""
_SAMPLES_TO_TRY = 200


def group_by_pattern(dataset: Dataset, pattern: str, root: Path) -> None:
    """A file that it does not match keeps the group that it had."""
    groups = _captures([_below(sample.path, root) for sample in dataset.samples], pattern)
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
    dataset.has_group_column, dataset.grouped_by = True, "a pattern in the file names"


def share_matched(dataset: Dataset, pattern: str, root: Path) -> float:
    return sum(map(bool, _captures([_below(one.path, root) for one in dataset.samples], pattern))) / len(dataset)


def groups_in_names(paths: list[Path], root: Path, classes: int, known: Sequence[Sample] = ()) -> list[str]:
    """Each path's group by the coarsest usual pattern that seems to find patients. Empty if there is no such pattern.

    A pattern that gave the `known` samples their groups needs no more evidence.
    """
    distinct = list(dict.fromkeys(paths))
    texts = [_below(path, root) for path in distinct]
    if known_pattern := pattern_behind(known):
        candidates = [_captures(texts, known_pattern)]
    else:
        captures = (_captures(texts, pattern) for pattern in (*_NAME_PATTERNS, *_FOLDER_PATTERNS))
        stems = [path.stem for path in distinct]
        candidates = [groups for groups in captures if _seem_to_be_patients(groups, stems, classes)]
    if not candidates:
        return []
    coarsest = min(candidates, key=lambda groups: len(set(groups) - {""}) + groups.count(""))
    by_path = dict(zip(distinct, coarsest, strict=True))
    return [by_path[path] for path in paths]


def pattern_behind(samples: Sequence[Sample]) -> str | None:
    """The usual pattern of file names that gives these samples the groups that they have, if any does."""
    grouped = [sample for sample in samples[:: max(1, len(samples) // _SAMPLES_TO_TRY)] if sample.group]
    names, groups = [sample.path.name for sample in grouped], [sample.group for sample in grouped]
    return next((pattern for pattern in _NAME_PATTERNS if grouped and _captures(names, pattern) == groups), None)


def _seem_to_be_patients(groups: list[str], stems: list[str], classes: int) -> bool:
    # Names count, and not files: each class's folder may have its own 001.png.
    members = defaultdict(set)
    for group, stem in zip(groups, stems, strict=True):
        if group:
            members[group].add(stem)
    shared = {group for group, own in members.items() if len(own) > 1 and not _PORTION.fullmatch(group)}
    have_digits = 2 * sum(bool(re.search(r"\d", group)) for group in shared) > len(shared)
    fewest = max(classes, 2) * (_GROUPS_PER_CLASS if have_digits else _GROUPS_PER_CLASS_WITHOUT_DIGITS)
    in_groups = sum(group in shared for group in groups)
    return len(shared) >= max(_FEWEST_GROUPS, fewest) and in_groups >= _LEAST_SHARE_IN_GROUPS * len(groups)


def _captures(texts: list[str], pattern: str) -> list[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise LookalikeError(f"--group-pattern {pattern} is no regular expression: {error}. Correct it.") from error
    if not compiled.groups:
        raise LookalikeError(rf"--group-pattern {pattern} needs brackets round the group's part, as in (\d+)[LR].")
    return [(match and match[1]) or "" for match in map(compiled.search, texts)]


def _below(path: Path, root: Path) -> str:
    """A table may list images beside its own folder. The folders that both share never count."""
    shared = next((place for place, (a, b) in enumerate(zip_longest(path.parts, root.parts)) if a != b), 0)
    return "/".join(path.parts[shared:]) if shared else path.as_posix()
