"""Finding the groups of a data set: from a table's columns of ids, DICOM tags, slides or file names."""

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
from lookalike.errors import LookalikeError
from lookalike.io.slides import box_of

# --- Groups that stand in the files' names: taken from there by a pattern, or found there.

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


# --- Finding the groups of a data set: from a table's ids, DICOM's ids, the slides, or the files' names.

_LARGEST_SHARE_AFTER_MERGING = 1 / 3
"""Ids that would join more of the files than this are running numbers, such as lesion 1, 2 and 3 of every study."""
_LARGEST_LESION, _LARGEST_SHARE_OF_A_LESION = 10, 0.05
"""The same for finer ids that join patients: a group may hold this many samples, or this share of them."""
_NEARLY_EVERYONE, _FEWEST_FILES_TO_TELL = 0.9, 20


@dataclass(frozen=True)
class _Source:
    name: str
    ids: list[str]
    """One for each file, in the form in which it is stored. Blank where the source says nothing."""
    is_named: bool = False
    """Whether the user chose it."""
    merges: bool = True
    """Whether groups of an earlier source that share one of these ids become one group."""
    merges_patients: bool = False
    is_column: bool = False


def find_groups(
    dataset: Dataset, settings: DataSettings, root: Path, tag: str | None = None, known: Sequence[Case] = ()
) -> None:
    """Give each case the id of the first source that has one for it, and say which sources were used.

    `tag` is a DICOM tag that the user chose. `known` are the samples of a run that these data are added to or compared
    with. They show which sources to trust in data that are too few to tell, such as the files of one new patient.
    """
    files_by_sample = [_files_of(case) for case in dataset.cases]
    files = [file for own in files_by_sample for file in own]
    rows = [row for row, own in enumerate(files_by_sample) for _ in own]
    grouping = _Grouping(rows, may_merge_singles=not (settings.group or settings.group_pattern or tag))
    for source in _sources(dataset, settings, files, rows, tag, known, grouping):
        grouping.add(source)
    is_chosen = any(source.is_named for source in grouping.used) or (dataset.has_group_column and dataset.has_groups)
    if settings.finds_groups and not is_chosen and not grouping.joins_ids():
        paths = [_path_to_match(case, root) for case in dataset.cases]
        classes = 0 if settings.folder_labels is False else len(dataset.classes())
        if names := groups_in_names(dataset, paths, root, classes, known):
            grouping.add(_Source("the file names", [names[row] for row in rows]))
    if not dataset.has_group_column:
        # The reader has put the tiles of a slide, or the files of a table's folder, into one group.
        slides = [file.name if box_of(dataset.cases[row].path) else "" for row, file in zip(rows, files, strict=True)]
        ids = [dataset.cases[row].group or slide for row, slide in zip(rows, slides, strict=True)]
        grouping.add(_Source("the slide" if any(slides) else "the folder", ids, merges=False))

    # A case lies in one group, even if its files have several ids.
    groups = dict(zip(rows, _merged(grouping.groups, rows), strict=True)) if len(files) > len(dataset) else None
    final = list(groups.values()) if groups else grouping.groups
    dataset.cases = [
        one if one.group == group else replace(one, group=group)
        for one, group in zip(dataset.cases, final, strict=True)
    ]
    dataset.id_columns = {}
    dataset.running_numbers |= {group for group in set(final) if not hash_kind(group) and is_running_number(group)}
    dataset.has_group_column |= any(source.is_column for source in grouping.used)
    dataset.grouped_by = ", then ".join(source.name for source in grouping.used)
    dataset.groups_were_found = not all(source.is_named for source in grouping.used)
    _say_what_was_used(dataset)
    blank = [one.path.name for one in dataset.cases if not one.group and one.path.name.upper() != "DICOMDIR"]
    if tag and blank and dataset.has_groups:
        dataset.warn(f"{len(blank):,} files have no patient id, and are not kept with their patient.", blank)


class _Grouping:
    """Each file's group, as one source after another is added."""

    def __init__(self, rows: list[int], may_merge_singles: bool) -> None:
        """`rows` has each file's sample. Ids that join no two samples give way to later ids, if `may_merge_singles`."""
        self._rows, self._may_merge_singles = rows, may_merge_singles
        self.groups = [""] * len(rows)
        self.used: list[_Source] = []

    @property
    def is_complete(self) -> bool:
        return all(self.groups)

    def joins_ids(self) -> bool:
        """Whether the ids so far name patients, or put any two samples together."""
        names_patients = self.is_complete and all(hash_kind(group) == PATIENT for group in set(self.groups))
        return names_patients or self._most_samples(self.groups) > 1

    def _most_samples(self, groups: list[str]) -> int:
        return _largest([group for group, _ in set(zip(groups, self._rows, strict=True))])

    def add(self, source: _Source) -> None:
        homes = defaultdict(set)
        for group, id_ in zip(self.groups, source.ids, strict=True):
            if group and id_:
                homes[id_].add(group)
        # A file without a patient id joins the patient whose other files are of the same study or lesion.
        adopted = {id_: next(iter(own)) for id_, own in homes.items() if len(own) == 1}
        groups = [group or adopted.get(id_, id_) for group, id_ in zip(self.groups, source.ids, strict=True)]
        if source.merges and len(adopted) < len(homes) and not any(earlier.is_named for earlier in self.used):
            links = [
                id_ if source.merges_patients or hash_kind(group) != PATIENT else ""
                for group, id_ in zip(groups, source.ids, strict=True)
            ]
            merged = _merged(groups, links)
            if _largest(merged) <= max(_largest(groups), _LARGEST_SHARE_AFTER_MERGING * len(groups)):
                groups = merged
        if self._may_merge_singles and len(adopted) < len(homes) and self._most_samples(self.groups) == 1:
            # An anonymiser may have given each image a new patient id, and left the ids of the lesions.
            merged, samples = _merged(groups, source.ids), self._rows[-1] + 1
            limit = max(_LARGEST_LESION, _LARGEST_SHARE_OF_A_LESION * samples)
            if self._most_samples(merged) <= min(limit, _LARGEST_SHARE_AFTER_MERGING * samples):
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
    """From the coarsest to the finest. DICOM's tags are read only if the table leaves something open."""
    known_groups = {case.group for case in known} - {""}
    trusted, labels = set(map(hash_kind, known_groups)), [dataset.cases[row].label for row in rows]

    def found(name: str, ids: list[str], kind: str | None, is_dicom: bool = False) -> _Source:
        # DICOM's study and series ids are unique, and show one patient even if each file got a new patient id.
        is_uid = is_dicom and kind != PATIENT
        merges = kind == PATIENT or not dataset.has_group_column
        ids = _usable(ids, kind in trusted)
        if not is_uid and (filler := _filler_among(ids, kind in trusted)):
            dataset.warn(
                f"{ids.count(filler):,} files have one value in {name}, which is taken to mean no id.", [filler]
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
                by_file = {_slide_or_file(path): cell for path, cell in cells.items()}
                ids = [by_file.get(file, "") for file in files]
                # Few rows for a run that knows these ids are simply a few of its lesions or studies.
                if not are_too_few_for_ids(title, ids, labels) or known_groups.intersection(ids):
                    yield found(f"the column {title}", ids, kind)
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
        # Beside a column of patients, one that only repeats the classes names the arms of a study.
        if is_named or not repeats_the_classes(ids, labels):
            yield _Source(dataset.grouped_by, ids, is_named)
    tags = _read_dicom_ids(files) if tag else None
    if tag and tags:
        if settings.group and not any(tags[tag]):
            raise NoSuchIds
        ids = _usable(tags[tag], may_be_one=True) if settings.finds_groups else tags[tag]
        yield _Source(f"DICOM's {tag}", stored_ids(dataset, ids, DICOM_ID_TAGS[tag]), is_named=True)
    if not settings.finds_groups:
        return
    yield from columns(of_patients=True)
    if not grouping.is_complete:
        tags = tags or _read_dicom_ids(files)
    for of_patients in (True, False):
        for name, ids in (tags or {}).items():
            if any(ids) and ((kind := DICOM_ID_TAGS[name]) == PATIENT) == of_patients:
                yield found(f"DICOM's {name}", ids, kind, is_dicom=True)
        if of_patients:
            yield from columns(of_patients=False)


class NoSuchIds(LookalikeError):
    """No file has the DICOM tag that the user chose."""


def _read_dicom_ids(files: list[Path]) -> dict[str, list[str]]:
    ids: dict[Path, dict[str, str]] = {}
    if dicom := list(filter(is_dicom_file, dict.fromkeys(files))):
        from lookalike.io.dicom import read_ids

        with progress_bar("Reading patient ids", len(dicom)) as advance:
            for file in dicom:
                ids[file] = read_ids(file, list(DICOM_ID_TAGS))
                advance(1)
    return {tag: [ids.get(file, {}).get(tag, "") for file in files] for tag in DICOM_ID_TAGS}


def _usable(ids: list[str], may_be_one: bool) -> list[str]:
    """Placeholders become blank, and so does an id that everyone has. `p1` and `P1` become one id."""
    first_spellings: dict[str, str] = {}
    spellings = {
        id_: first_spellings.setdefault(spelling_key(id_, " "), id_)
        for id_ in sorted(set(ids))
        if not is_placeholder(id_)
    }
    usable = [spellings.get(id_, "") for id_ in ids]
    is_everyones = len(first_spellings) == 1 and 2 * sum(map(bool, usable)) > len(ids)
    return [""] * len(ids) if is_everyones and not may_be_one else usable


def _filler_among(ids: list[str], is_trusted: bool) -> str | None:
    """The value that stands for "unknown": a 0 or 999 that most files have, or any id that nearly all files have."""
    counts = Counter(filter(None, ids))
    if len(counts) < 2 or len(ids) < _FEWEST_FILES_TO_TELL:
        return None
    commonest, count = counts.most_common(1)[0]
    if re.fullmatch(r"(0+|99+)(\.0+)?", commonest) and 2 * count > len(ids):
        return commonest
    return commonest if count > _NEARLY_EVERYONE * len(ids) and not is_trusted else None


def stored_ids(dataset: Dataset, ids: list[str], kind: str | None) -> list[str]:
    """The ids as keyed hashes of this `kind`, if any. A hash hides which were running numbers, so that is noted."""
    hashes = hashes_of(ids, kind) if kind else {}
    dataset.running_numbers |= {hashed for id_, hashed in hashes.items() if is_running_number(id_)}
    return [hashes.get(id_, id_) for id_ in ids]


def _merged(groups: list[str], links: Sequence[object]) -> list[str]:
    """Groups that share a link become one, under the id that sorts first."""
    components = connected(group_codes(groups), group_codes(links)).tolist()
    names: dict[int, str] = {}
    for component, group in zip(components, groups, strict=True):
        if group:
            names[component] = min(names.get(component, group), group)
    return [names.get(component, "") for component in components]


def _largest(groups: list[str]) -> int:
    return max(Counter(filter(None, groups)).values(), default=0)


def _files_of(case: Case) -> list[Path]:
    return files_of(case.input) if case.images else [_slide_or_file(case.path)]


def _path_to_match(case: Case, root: Path) -> Path:
    """A pattern must not part the tiles of a slide, or the files of a folder that one row of a table lists."""
    return root / case.group if case.group and not box_of(case.path) else _slide_or_file(case.path)


def _slide_or_file(path: Path) -> Path:
    return path.parent if box_of(path) else path


def _say_what_was_used(dataset: Dataset) -> None:
    if not (groups := {case.group for case in dataset.cases} - {""}):
        return
    count = f"{len(groups):,} groups" if len(groups) > 1 else "one group"
    sentences = [f"{'Found' if dataset.groups_were_found else 'Using'} {count}, by {dataset.grouped_by}."]
    if blank := sum(not case.group for case in dataset.cases):
        sentences.append(f"Each image without an id ({blank:,} of {len(dataset):,}) is a group of its own.")
    if any(map(hash_kind, groups)):
        sentences.append("Only keyed hashes of patient ids and DICOM's ids are stored.")
    if dataset.groups_were_found:
        sentences.append("For other groups, pass --group COLUMN, --group-pattern or --group none.")
    note(" ".join(sentences))
