"""Finding the groups of a data set, from a table's columns of ids, DICOM tags, slides or file names.

A group is the set of images of one patient, lesion, study or slide. It must stay in one split.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from lookalike.console import note, progress_bar
from lookalike.data.cases import files_of, is_dicom_file
from lookalike.data.dataset import Case, Dataset, connected, group_codes
from lookalike.data.patients import hash_kind, hashes_of
from lookalike.data.settings import DataSettings
from lookalike.data.tables.ids import (
    DICOM_ID_TAGS,
    PATIENT,
    are_too_few_for_ids,
    hash_kind_of_title,
    is_placeholder,
    is_running_number,
    repeats_the_classes,
    spelling_key,
)
from lookalike.errors import LookalikeError, counted
from lookalike.io.slides import box_of
from lookalike.io.video import seconds_of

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
"""Matches the name of one part of a download, such as `images_003`."""
_MOST_PORTIONS = 20
"""A download has at most this many parts, such as `images_003`. More such names are taken for patients."""
_FEWEST_GROUPS, _LEAST_SHARE_IN_GROUPS = 5, 0.3
_GROUPS_PER_CLASS, _GROUPS_PER_CLASS_WITHOUT_DIGITS = 2, 5
"""File names count as groups only if they give this many groups for each class.

Names without digits are more often subclasses than patients, so more of them are needed.
"""
_LARGEST_NEW_GROUP = 4
"""A run's file name pattern is rejected for new files if it makes a group more than this many times the size of the
run's largest group.
"""
_CASES_TO_TRY = 200
_LARGEST_SHARE_AFTER_MERGING = 1 / 3
"""Groups are not merged if one group would then hold more than this share of the files.

Ids that link so many files are serial numbers, such as lesion 1, 2 and 3 of every study.
"""
_LARGEST_LESION, _LARGEST_SHARE_OF_A_LESION = 10, 0.05
"""An anonymiser may give every image a new patient id. Images that share a lesion id are then grouped instead, unless
that would make a group of more than this many cases and more than this share of all cases.
"""
_NEARLY_EVERYONE, _FEWEST_FILES_TO_TELL = 0.9, 20


class NoSuchIds(LookalikeError):
    """Raised when no file has the DICOM tag that the user chose for the groups."""


@dataclass(frozen=True)
class _Source:
    """One place that ids come from, such as a table's column, a DICOM tag or the file names."""

    name: str
    ids: list[str]
    """Each file's id, hashed if it will be stored hashed. It is empty where this source has no id for the file."""
    is_named: bool = False
    """Whether the user chose this source, with a flag or with a column called `group`."""
    merges: bool = True
    """Whether groups from earlier sources are merged if their files share an id of this source."""
    merges_patients: bool = False
    """Whether such merging also applies to groups that have different patient ids."""
    is_column: bool = False


def find_groups(
    dataset: Dataset, settings: DataSettings, root: Path, tag: str | None = None, known: Sequence[Case] = ()
) -> None:
    """Set each case's group from the first source that has an id for it, and print which sources were used.

    `tag` is a DICOM tag that the user chose. `known` are the cases of a run that these data are added to or compared
    with. They show which sources to trust when the data are too few to tell, as the files of one new patient are.
    """
    files_by_case = [_files_of(case) for case in dataset.cases]
    files = [file for case_files in files_by_case for file in case_files]
    rows = [row for row, case_files in enumerate(files_by_case) for _ in case_files]
    grouping = _Grouping(rows, may_merge_singles=not (settings.group or settings.group_pattern or tag))
    for source in _sources(dataset, settings, files, rows, tag, known, grouping):
        grouping.add(source)
    is_chosen = any(source.is_named for source in grouping.used) or (dataset.has_group_column and dataset.has_groups)
    if settings.finds_groups and not is_chosen and not grouping.joins_ids():
        paths = [_path_to_match(case, root) for case in dataset.cases]
        classes = 0 if settings.folder_labels is False else len(dataset.classes())
        if names := _groups_in_names(dataset, paths, root, classes, known):
            grouping.add(_Source("the file names", [names[row] for row in rows]))
    if not dataset.has_group_column:
        # The tiles of a slide, the frames of a video, and the files of a folder that a table's row names, already share
        # a group.
        cases = [dataset.cases[row] for row in rows]
        ids = [case.group or (case.path.parent.name if _cut_from(case.path) else "") for case in cases]
        name = " or ".join(sorted({_cut_from(case.path) for case in dataset.cases} - {""})) or "folder"
        grouping.add(_Source(f"the {name}", ids, merges=False))

    # A case lies in one group, even if its files have several ids.
    groups = dict(zip(rows, _merge_groups(grouping.groups, rows), strict=True)) if len(files) > len(dataset) else None
    final = list(groups.values()) if groups else grouping.groups
    dataset.cases = [
        entry if entry.group == group else replace(entry, group=group)
        for entry, group in zip(dataset.cases, final, strict=True)
    ]
    dataset.id_columns = {}
    dataset.running_numbers |= {group for group in set(final) if not hash_kind(group) and is_running_number(group)}
    dataset.has_group_column |= any(source.is_column for source in grouping.used)
    dataset.grouped_by = ", then ".join(source.name for source in grouping.used)
    dataset.groups_were_found = not all(source.is_named for source in grouping.used)
    _report_groups(dataset)
    blank = [entry.path.name for entry in dataset.cases if not entry.group and entry.path.name.upper() != "DICOMDIR"]
    if tag and blank and dataset.has_groups:
        dataset.warn(
            f"{counted(len(blank), 'file has', 'files have')} no patient id, so a patient may lie in two splits.", blank
        )


class _Grouping:
    """The group of each file, built up by adding one source of ids after another."""

    def __init__(self, rows: list[int], may_merge_singles: bool) -> None:
        """Start with no groups. `rows` holds the index of each file's case.

        If `may_merge_singles` is true and no group has two cases yet, the ids of a later source may merge groups.
        """
        self._rows, self._may_merge_singles = rows, may_merge_singles
        self.groups = [""] * len(rows)
        self.used: list[_Source] = []

    @property
    def is_complete(self) -> bool:
        return all(self.groups)

    def joins_ids(self) -> bool:
        """Return whether every file has a patient id by now, or any group holds two or more cases."""
        names_patients = self.is_complete and all(hash_kind(group) == PATIENT for group in set(self.groups))
        return names_patients or self._cases_in_largest(self.groups) > 1

    def _cases_in_largest(self, groups: list[str]) -> int:
        """Return the number of cases in the largest group."""
        return _largest_group_size([group for group, _ in set(zip(groups, self._rows, strict=True))])

    def add(self, source: _Source) -> None:
        """Give the files without a group the source's ids, and merge the groups that these ids link, if allowed."""
        groups_by_id = defaultdict(set)
        for group, id_ in zip(self.groups, source.ids, strict=True):
            if group and id_:
                groups_by_id[id_].add(group)
        # A file without a patient id joins the patient whose other files are of the same study or lesion.
        adopted = {id_: next(iter(linked)) for id_, linked in groups_by_id.items() if len(linked) == 1}
        groups = [group or adopted.get(id_, id_) for group, id_ in zip(self.groups, source.ids, strict=True)]
        if source.merges and len(adopted) < len(groups_by_id) and not any(earlier.is_named for earlier in self.used):
            links = [
                id_ if source.merges_patients or hash_kind(group) != PATIENT else ""
                for group, id_ in zip(groups, source.ids, strict=True)
            ]
            merged = _merge_groups(groups, links)
            if _largest_group_size(merged) <= max(
                _largest_group_size(groups), _LARGEST_SHARE_AFTER_MERGING * len(groups)
            ):
                groups = merged
        if self._may_merge_singles and len(adopted) < len(groups_by_id) and self._cases_in_largest(self.groups) == 1:
            # An anonymiser may have given each image a new patient id, and left the ids of the lesions.
            merged, case_count = _merge_groups(groups, source.ids), self._rows[-1] + 1
            limit = max(_LARGEST_LESION, _LARGEST_SHARE_OF_A_LESION * case_count)
            if self._cases_in_largest(merged) <= min(limit, _LARGEST_SHARE_AFTER_MERGING * case_count):
                groups = merged
        if groups != self.groups:
            self.groups = groups
            self.used.append(source)


def _sources(
    dataset: Dataset,
    settings: DataSettings,
    files: list[Path],
    rows: list[int],
    tag: str | None,
    known: Sequence[Case],
    grouping: _Grouping,
) -> Iterator[_Source]:
    """Yield the sources of ids, from the coarsest (patients) to the finest (series).

    DICOM tags are read only if the user chose one, or if the table leaves some files without a patient.
    """
    known_groups = {case.group for case in known} - {""}
    trusted, labels = set(map(hash_kind, known_groups)), [dataset.cases[row].label for row in rows]

    def source_of(name: str, ids: list[str], kind: str | None, is_dicom: bool = False) -> _Source:
        # DICOM's study and series ids are unique, and show one patient even if each file got a new patient id.
        is_uid = is_dicom and kind != PATIENT
        merges = kind == PATIENT or not dataset.has_group_column
        ids = _usable_ids(ids, kind in trusted)
        if not is_uid and (filler := _filler_among(ids, kind in trusted)):
            dataset.warn(
                f"{ids.count(filler):,} files share a value in {name}, which is taken to mean no id.", [filler]
            )
            ids = ["" if id_ == filler else id_ for id_ in ids]
        return _Source(
            name,
            stored_ids(dataset, ids, kind),
            merges=merges,
            merges_patients=is_uid,
            is_column=not is_dicom,
        )

    def columns(of_patients: bool) -> Iterator[_Source]:
        for title, cells in dataset.id_columns.items():
            if ((kind := hash_kind_of_title(title)) == PATIENT) == of_patients:
                by_file = {_whole_file(path): cell for path, cell in cells.items()}
                ids = [by_file.get(file, "") for file in files]
                # A column with few values still holds ids if the run already has some of those values as groups.
                if not are_too_few_for_ids(title, ids, labels) or known_groups.intersection(ids):
                    yield source_of(f"the column {title}", ids, kind)
                elif not grouping.is_complete:
                    dataset.warn(
                        f"The column {title} has only {len(set(ids) - {''})} values, so it is not used for groups. "
                        f"If the images of one value must stay in one split, pass --group {shlex.quote(title)}."
                    )

    if dataset.has_group_column:
        # A column that is merely called `group` may be finer than the table's patients.
        has_patients = any(hash_kind_of_title(title) == PATIENT for title in dataset.id_columns)
        is_named = bool(settings.group or settings.group_pattern) or not has_patients
        ids = [dataset.cases[row].group for row in rows]
        # If the table also has patient ids, a `group` column that repeats the classes names the arms of a study.
        if is_named or not repeats_the_classes(ids, labels):
            yield _Source(dataset.grouped_by, ids, is_named)
    tags = _read_dicom_ids(files) if tag else None
    if tag and tags:
        if settings.group and not any(tags[tag]):
            raise NoSuchIds
        ids = _usable_ids(tags[tag], may_be_one=True) if settings.finds_groups else tags[tag]
        yield _Source(f"DICOM's {tag}", stored_ids(dataset, ids, DICOM_ID_TAGS[tag]), is_named=True)
    if not settings.finds_groups:
        return
    yield from columns(of_patients=True)
    if not grouping.is_complete:
        tags = tags or _read_dicom_ids(files)
    for of_patients in (True, False):
        for name, ids in (tags or {}).items():
            if any(ids) and ((kind := DICOM_ID_TAGS[name]) == PATIENT) == of_patients:
                yield source_of(f"DICOM's {name}", ids, kind, is_dicom=True)
        if of_patients:
            yield from columns(of_patients=False)


def _read_dicom_ids(files: list[Path]) -> dict[str, list[str]]:
    ids: dict[Path, dict[str, str]] = {}
    if dicom := list(filter(is_dicom_file, dict.fromkeys(files))):
        from lookalike.io.dicom import read_ids

        with progress_bar("Reading patient ids", len(dicom)) as advance:
            for file in dicom:
                ids[file] = read_ids(file, list(DICOM_ID_TAGS))
                advance(1)
    return {tag: [ids.get(file, {}).get(tag, "") for file in files] for tag in DICOM_ID_TAGS}


def _usable_ids(ids: list[str], may_be_one: bool) -> list[str]:
    """Return the ids with placeholders blanked, and with spellings such as `p1` and `P1` made equal.

    If there is only one id and most files have it, it is blanked too, unless `may_be_one` is true.
    """
    first_spellings: dict[str, str] = {}
    spellings = {
        id_: first_spellings.setdefault(spelling_key(id_, " "), id_)
        for id_ in sorted(set(ids))
        if not is_placeholder(id_)
    }
    usable = [spellings.get(id_, "") for id_ in ids]
    is_shared_by_all = len(first_spellings) == 1 and 2 * sum(map(bool, usable)) > len(ids)
    return [""] * len(ids) if is_shared_by_all and not may_be_one else usable


def _filler_among(ids: list[str], is_trusted: bool) -> str | None:
    """Return the id that really means "unknown", or None if there is none.

    That is a 0 or 999 that most files have or, unless the source `is_trusted`, any id that nearly all files have.
    """
    counts = Counter(filter(None, ids))
    if len(counts) < 2 or len(ids) < _FEWEST_FILES_TO_TELL:
        return None
    commonest, count = counts.most_common(1)[0]
    if re.fullmatch(r"(0+|99+)(\.0+)?", commonest) and 2 * count > len(ids):
        return commonest
    return commonest if count > _NEARLY_EVERYONE * len(ids) and not is_trusted else None


def stored_ids(dataset: Dataset, ids: list[str], kind: str | None) -> list[str]:
    """Return the ids as a run stores them: as keyed hashes of this `kind`, or unchanged if `kind` is None.

    A hash hides whether an id was a short serial number, so that is recorded in `dataset.running_numbers`.
    """
    hashes = hashes_of(ids, kind) if kind else {}
    dataset.running_numbers |= {hashed for id_, hashed in hashes.items() if is_running_number(id_)}
    return [hashes.get(id_, id_) for id_ in ids]


def _merge_groups(groups: list[str], links: Sequence[object]) -> list[str]:
    """Return each file's group after merging the groups that share a link.

    A merged group takes the id that sorts first.
    """
    components = connected(group_codes(groups), group_codes(links)).tolist()
    names: dict[int, str] = {}
    for component, group in zip(components, groups, strict=True):
        if group:
            names[component] = min(names.get(component, group), group)
    return [names.get(component, "") for component in components]


def _largest_group_size(groups: list[str]) -> int:
    return max(Counter(filter(None, groups)).values(), default=0)


def _files_of(case: Case) -> list[Path]:
    return files_of(case.input) if case.images else [_whole_file(case.path)]


def _path_to_match(case: Case, root: Path) -> Path:
    """Return the path in which to look for a case's group.

    For a tile or a frame this is its slide or video, and for a file of a folder that a table's row names it is that
    folder, so that no pattern separates them.
    """
    return root / case.group if case.group and not _cut_from(case.path) else _whole_file(case.path)


def _cut_from(path: Path) -> str:
    """Return "slide" for a tile's path, "video" for a frame's path, and an empty string for any other path."""
    return "slide" if box_of(path) else "video" if seconds_of(path) is not None else ""


def _whole_file(path: Path) -> Path:
    return path.parent if _cut_from(path) else path


def _report_groups(dataset: Dataset) -> None:
    if not (groups := {case.group for case in dataset.cases} - {""}):
        return
    count = f"{len(groups):,} groups" if len(groups) > 1 else "one group"
    sentences = [f"{'Found' if dataset.groups_were_found else 'Using'} {count}, by {dataset.grouped_by}."]
    if blank := sum(not case.group for case in dataset.cases):
        sentences.append(f"Each image without an id ({blank:,} of {len(dataset):,}) is a group of its own.")
    if any(map(hash_kind, groups)):
        sentences.append("New patient ids and DICOM ids are stored as keyed hashes.")
    if dataset.groups_were_found:
        sentences.append("For other groups, pass --group COLUMN, --group-pattern or --group none.")
    note(" ".join(sentences))


def group_by_pattern(dataset: Dataset, pattern: str, root: Path) -> None:
    """Set each case's group to what the regular expression captures in its path below `root`.

    A case whose path does not match keeps the group that it had.
    """
    groups = _captures([_relative_path(case.path, root) for case in dataset.cases], pattern)
    if not any(groups):
        example = _relative_path(dataset.cases[0].path, root)
        raise LookalikeError(f"--group-pattern {pattern} matches none of the paths, such as {example}. Correct it.")
    if missed := [entry.path.name for entry, group in zip(dataset.cases, groups, strict=True) if not group]:
        dataset.warn(
            f"{counted(len(missed), 'file does', 'files do')} not match --group-pattern, and will get no group from "
            "it.",
            missed,
        )
    case_by_group = {group: entry for entry, group in zip(dataset.cases, groups, strict=True) if group}
    group, case = next(iter(case_by_group.items()))
    count = f"{len(case_by_group):,} groups" if len(case_by_group) > 1 else "one group"
    note(f"--group-pattern makes {count}, such as {group} for {_relative_path(case.path, root)}.")
    if len(case_by_group) == len(groups) - len(missed) > 1:
        dataset.warn("--group-pattern gives each image a group of its own. Put only the patient's id in brackets.")
    elif len(case_by_group) <= len(dataset.classes()) < len(dataset) / 2:
        dataset.warn("--group-pattern gives no more groups than there are classes. It may match a folder's name.")
    dataset.cases = [
        replace(entry, group=captured or entry.group) for entry, captured in zip(dataset.cases, groups, strict=True)
    ]
    dataset.has_group_column, dataset.grouped_by = True, "a pattern in the file names"


def share_matched(dataset: Dataset, pattern: str, root: Path) -> float:
    """Return the share of the cases, from 0 to 1, in whose paths the pattern captures a group."""
    return sum(map(bool, _captures([_relative_path(case.path, root) for case in dataset.cases], pattern))) / len(
        dataset
    )


def _groups_in_names(dataset: Dataset, paths: list[Path], root: Path, classes: int, known: Sequence[Case]) -> list[str]:
    """Return each path's group, by the coarsest built-in pattern that seems to identify patients.

    The result is empty if no pattern does. `known` are the cases of a run. If the files are named like those cases, the
    run's pattern is used without further evidence.
    """
    distinct = list(dict.fromkeys(paths))
    texts, stems = [_relative_path(path, root) for path in distinct], [path.stem for path in distinct]
    if pattern := pattern_that_fits(known, distinct):
        candidates = [_captures([path.name for path in distinct], pattern)]
    else:
        captures = {regex: _captures(texts, regex) for regex in (*_NAME_PATTERNS, *_FOLDER_PATTERNS, _WHOLE_FOLDER)}
        likely = {regex: groups for regex, groups in captures.items() if _seem_to_be_patients(groups, stems, classes)}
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
    """Return the built-in file name pattern that gave a run's `known` cases their groups.

    Return None if there is no such pattern, or if the new `paths` are named differently.
    """
    grouped = [case for case in known if case.group]
    tried = grouped[:: max(1, len(grouped) // _CASES_TO_TRY)]
    names, groups = [case.path.name for case in tried], [case.group for case in tried]
    pattern = next((regex for regex in _NAME_PATTERNS if grouped and _captures(names, regex) == groups), None)
    if pattern is None:
        return None
    shapes, sizes = {_name_shape(case.group, case.path) for case in grouped}, Counter(case.group for case in grouped)
    new_groups = _captures([path.name for path in paths], pattern)
    alike = sum(_name_shape(group, path) in shapes for group, path in zip(new_groups, paths, strict=True))
    largest_new = max(Counter(group for group in new_groups if group and group not in sizes).values(), default=0)
    return pattern if 2 * alike > len(paths) and largest_new <= _LARGEST_NEW_GROUP * max(sizes.values()) else None


def _name_shape(group: str, path: Path) -> tuple[str, bool]:
    """Return the group's id with every number replaced by 0, and whether the file's name holds more than the id."""
    return re.sub(r"\d+", "0", group), group != path.stem


def _seem_to_be_patients(groups: list[str], stems: list[str], classes: int, per_class: int | None = None) -> bool:
    """Return whether these candidate groups are numerous enough, and hold enough of the files, to be patients."""
    # Distinct names are counted, and not files, because every class folder may have a file called 001.png.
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
    # Class folders recur below train/ and test/, so the number of distinct last names must be large too.
    are_many = len(shared) >= max(_FEWEST_GROUPS, max(classes, 2) * per_class) and len(names) > max(classes, 2)
    return are_many and sum(group in shared for group in groups) >= _LEAST_SHARE_IN_GROUPS * len(groups)


def _last_parts(groups: set[str]) -> set[str]:
    return {group.rpartition("/")[2] for group in groups}


def _captures(texts: list[str], pattern: str) -> list[str]:
    """Return what the pattern's first brackets capture in each text, or an empty string where it does not match."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise LookalikeError(f"--group-pattern {pattern} is no regular expression: {error}. Correct it.") from error
    if not compiled.groups:
        raise LookalikeError(rf"--group-pattern {pattern} needs brackets round the group's id, as in (\d+)[LR].")
    return [(match and match[1]) or "" for match in map(compiled.search, texts)]


def _relative_path(path: Path, root: Path) -> str:
    """Return the path without the leading folders that it shares with `root`.

    The path need not lie below `root`, since a table may list images outside its folder.
    """
    shared = next((place for place, (a, b) in enumerate(zip_longest(path.parts, root.parts)) if a != b), 0)
    return "/".join(path.parts[shared:]) if shared else path.as_posix()
