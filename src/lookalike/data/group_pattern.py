"""Groups that stand in the files' names: taken from there by a pattern, or found there."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from lookalike.console import note
from lookalike.data.dataset import Case, Dataset
from lookalike.errors import LookalikeError

_NAMED_PATIENT = r"(?i)(?<![a-z])((?:patient|subject|participant|person|pat|subj|sub|pt)[-_ ]?\d+)[^/]*$"
_NAME_PATTERNS = (
    r"([^/]*?\d{3,})[^/]*$",  # 9003175L.jpg, P0042_scan2.png
    r"([^/\d]*\d+)[-_ ][^/]*$",  # 7_left.jpg
    _NAMED_PATIENT,  # img1_patient7.png
    r"(?:^|/)([^/\d]*\d+)[A-Za-z]{1,5}\.[^/]*$",  # 17L.png
    r"(?:^|/)([^/\d]*\d+[^/\d]+\d+)[-_ ][^/]*$",  # BraTS2021_00012_3.png
    r"(?:^|/)([^/\d]*\d+(?:[^/\d]+\d+){2})[-_ ][^/]*$",  # T1_site2_P007_1.png
    r"(?:^|/)([^/\d]+?)[-_ ]+\d[^/]*$",  # Smith_1.png
)
_FOLDER_PATTERNS = tuple(rf"^(?:[^/]+/){{{depth}}}([^/]+)/" for depth in range(6))  # A folder for each patient.
_WHOLE_FOLDER = r"^(.+)/[^/]+$"  # benign/patient0/a.png, where each class numbers its patients anew.
_PORTION = re.compile(r"(.*[-_ /])?(part|batch|fold|chunk|shard|images|imgs|class)[-_ ]?\d+", re.IGNORECASE)
_MOST_PORTIONS = 20
"""A download comes in a few portions, such as `images_003`. More than this many are taken for patients."""
_FEWEST_GROUPS, _LEAST_SHARE_IN_GROUPS = 5, 0.3
_GROUPS_PER_CLASS, _GROUPS_PER_CLASS_WITHOUT_DIGITS = 2, 5
"""Names without digits are more often those of subclasses than of patients, so there must be more of them."""
_LARGEST_NEW_GROUP = 4
"""A run's pattern does not fit new files if it makes a group this many times the size of the run's largest."""
_SAMPLES_TO_TRY = 200


def group_by_pattern(dataset: Dataset, pattern: str, root: Path) -> None:
    """A file that it does not match keeps the group that it had."""
    groups = _captures([_below(case.path, root) for case in dataset.cases], pattern)
    if not any(groups):
        example = _below(dataset.cases[0].path, root)
        raise LookalikeError(f"--group-pattern {pattern} matches none of the paths, such as {example}. Correct it.")
    if missed := [one.path.name for one, group in zip(dataset.cases, groups, strict=True) if not group]:
        dataset.warn(f"{len(missed):,} files do not match --group-pattern, and are not kept with their group.", missed)
    found = {group: one for one, group in zip(dataset.cases, groups, strict=True) if group}
    group, case = next(iter(found.items()))
    count = f"{len(found):,} groups" if len(found) > 1 else "one group"
    note(f"--group-pattern makes {count}, such as {group} for {_below(case.path, root)}.")
    if len(found) == len(groups) - len(missed) > 1:
        dataset.warn("--group-pattern gives each image a group of its own. Put its brackets round the patient alone.")
    elif len(found) <= len(dataset.classes()) < len(dataset) / 2:
        dataset.warn("--group-pattern gives no more groups than there are classes. It may have caught a folder's name.")
    dataset.cases = [replace(one, group=own or one.group) for one, own in zip(dataset.cases, groups, strict=True)]
    dataset.has_group_column, dataset.grouped_by = True, "a pattern in the file names"


def share_matched(dataset: Dataset, pattern: str, root: Path) -> float:
    return sum(map(bool, _captures([_below(one.path, root) for one in dataset.cases], pattern))) / len(dataset)


def groups_in_names(dataset: Dataset, paths: list[Path], root: Path, classes: int, known: Sequence[Case]) -> list[str]:
    """Each path's group by the coarsest usual pattern that seems to find patients. Empty if there is no such pattern.

    Files that are named like the `known` samples of a run need no more evidence than that.
    """
    distinct = list(dict.fromkeys(paths))
    texts, stems = [_below(path, root) for path in distinct], [path.stem for path in distinct]
    if pattern := pattern_that_fits(known, distinct):
        candidates = [_captures([path.name for path in distinct], pattern)]
    else:
        captures = {one: _captures(texts, one) for one in (*_NAME_PATTERNS, *_FOLDER_PATTERNS, _WHOLE_FOLDER)}
        likely = {one: groups for one, groups in captures.items() if _seem_to_be_patients(groups, stems, classes)}
        if not likely and _seem_to_be_patients(captures[_WHOLE_FOLDER], stems, classes, _GROUPS_PER_CLASS):
            dataset.warn(
                "The classes have subfolders, which are few enough to be subclasses and are not used as groups. "
                f"If each holds one patient, pass --group-pattern '{_WHOLE_FOLDER}'."
            )
        says_patient = all(likely.get(_NAMED_PATIENT, [""]))
        candidates = [likely[_NAMED_PATIENT]] if says_patient else list(likely.values())
    if not candidates:
        return []
    coarsest = min(candidates, key=lambda groups: len(set(groups) - {""}) + groups.count(""))
    by_path = dict(zip(distinct, coarsest, strict=True))
    return [by_path[path] for path in paths]


def pattern_that_fits(known: Sequence[Case], paths: Sequence[Path]) -> str | None:
    """The usual pattern of file names that gave the `known` samples their groups, if these files are named alike."""
    grouped = [case for case in known if case.group]
    tried = grouped[:: max(1, len(grouped) // _SAMPLES_TO_TRY)]
    names, groups = [case.path.name for case in tried], [case.group for case in tried]
    pattern = next((one for one in _NAME_PATTERNS if grouped and _captures(names, one) == groups), None)
    if pattern is None:
        return None
    shapes, sizes = {_shape(one.group, one.path) for one in grouped}, Counter(one.group for one in grouped)
    new_groups = _captures([path.name for path in paths], pattern)
    alike = sum(_shape(group, path) in shapes for group, path in zip(new_groups, paths, strict=True))
    largest_new = max(Counter(group for group in new_groups if group and group not in sizes).values(), default=0)
    return pattern if 2 * alike > len(paths) and largest_new <= _LARGEST_NEW_GROUP * max(sizes.values()) else None


def _shape(group: str, path: Path) -> tuple[str, bool]:
    """The id without its numbers, and whether the file's name holds more than the id."""
    return re.sub(r"\d+", "0", group), group != path.stem


def _seem_to_be_patients(groups: list[str], stems: list[str], classes: int, per_class: int | None = None) -> bool:
    # Names count, and not files: each class's folder may have its own 001.png.
    members = defaultdict(set)
    for group, stem in zip(groups, stems, strict=True):
        if group:
            members[group].add(stem)
    shared = {group for group, names in members.items() if len(names) > 1}
    portions = set(filter(_PORTION.fullmatch, shared))
    shared -= portions if len(_last_parts(portions)) <= _MOST_PORTIONS else set()
    names = _last_parts(shared)
    have_digits = 2 * sum(bool(re.search(r"\d", name)) for name in names) > len(names)
    per_class = per_class or (_GROUPS_PER_CLASS if have_digits else _GROUPS_PER_CLASS_WITHOUT_DIGITS)
    # The folders of the classes recur below train/ and test/, and so do not count anew.
    are_many = len(shared) >= max(_FEWEST_GROUPS, max(classes, 2) * per_class) and len(names) > max(classes, 2)
    return are_many and sum(group in shared for group in groups) >= _LEAST_SHARE_IN_GROUPS * len(groups)


def _last_parts(groups: set[str]) -> set[str]:
    return {group.rpartition("/")[2] for group in groups}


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
