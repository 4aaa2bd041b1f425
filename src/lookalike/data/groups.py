"""Finding the groups of a data set: from a table's ids, DICOM's ids, the slides, or the files' names."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lookalike.console import note, progress_bar
from lookalike.data.cases.contents import is_dicom_file
from lookalike.data.cases.stack import files_of
from lookalike.data.dataset import Dataset, Sample, connected, group_codes
from lookalike.data.group_pattern import groups_in_names
from lookalike.data.images.slides import box_of
from lookalike.data.patients import (
    hash_kind,
    hashes_of,
)
from lookalike.data.settings import DataSettings
from lookalike.data.tables.ids import DICOM_ID_TAGS, PATIENT, hash_kind_of_title, is_placeholder, spelling_key
from lookalike.errors import LookalikeError

_LARGEST_SHARE_AFTER_MERGING = 1 / 3
"""Ids that would join more of the files than this are running numbers, such as lesion 1, 2 and 3 of every study."""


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
    dataset: Dataset, settings: DataSettings, root: Path, tag: str | None = None, known: Sequence[Sample] = ()
) -> None:
    """Give each sample the id of the first source that has one for it, and say which sources were used.

    `tag` is a DICOM tag that the user chose. `known` are the samples of a run that these data are added to or compared
    with. They show which sources to trust in data that are too few to tell, such as the files of one new patient.
    """
    files_by_sample = [_files_of(sample) for sample in dataset.samples]
    files = [file for own in files_by_sample for file in own]
    rows = [row for row, own in enumerate(files_by_sample) for _ in own]
    grouping = _Grouping(len(files))
    for source in _sources(dataset, settings, files, rows, tag, known, grouping):
        grouping.add(source)
    is_chosen = any(source.is_named for source in grouping.used) or (dataset.has_group_column and dataset.has_groups)
    if settings.finds_groups and not is_chosen and not grouping.joins_ids(rows):
        paths = [_path_to_match(sample, root) for sample in dataset.samples]
        classes = 0 if settings.folder_labels is False else len(dataset.classes())
        if names := groups_in_names(paths, root, classes, known):
            grouping.add(_Source("the file names", [names[row] for row in rows]))
    if not dataset.has_group_column:
        # The reader has put the tiles of a slide, or the files of a table's folder, into one group.
        slides = [file.name if box_of(dataset.samples[row].path) else "" for row, file in zip(rows, files, strict=True)]
        ids = [dataset.samples[row].group or slide for row, slide in zip(rows, slides, strict=True)]
        grouping.add(_Source("the slide" if any(slides) else "the folder", ids, merges=False))

    # A case lies in one group, even if its files have several ids.
    groups = dict(zip(rows, _merged(grouping.groups, rows), strict=True)) if len(files) > len(dataset) else None
    final = list(groups.values()) if groups else grouping.groups
    dataset.samples = [
        one if one.group == group else replace(one, group=group)
        for one, group in zip(dataset.samples, final, strict=True)
    ]
    dataset.id_columns = {}
    dataset.has_group_column |= any(source.is_column for source in grouping.used)
    dataset.grouped_by = ", then ".join(source.name for source in grouping.used)
    dataset.groups_were_found = not all(source.is_named for source in grouping.used)
    _say_what_was_used(dataset)
    blank = [one.path.name for one in dataset.samples if not one.group and one.path.name.upper() != "DICOMDIR"]
    if tag and blank and dataset.has_groups:
        dataset.warn(f"{len(blank):,} files have no patient id, and are not kept with their patient.", blank)


class _Grouping:
    """Each file's group, as one source after another is added."""

    def __init__(self, count: int) -> None:
        self.groups = [""] * count
        self.used: list[_Source] = []

    @property
    def is_complete(self) -> bool:
        return all(self.groups)

    def joins_ids(self, rows: list[int]) -> bool:
        """Whether the ids so far name patients, or put any two samples together."""
        members = {(group, row) for group, row in zip(self.groups, rows, strict=True) if group}
        groups = {group for group, _ in members}
        return len(groups) < len(members) or (self.is_complete and all(hash_kind(one) == PATIENT for one in groups))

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
        if groups != self.groups:
            self.groups = groups
            self.used.append(source)


def _sources(
    dataset: Dataset,
    settings: DataSettings,
    files: list[Path],
    rows: list[int],
    tag: str | None,
    known: Sequence[Sample],
    grouping: _Grouping,
) -> Iterator[_Source]:
    """From the coarsest to the finest. DICOM's tags are read only if the table leaves something open."""
    trusted = {hash_kind(group) for group in {sample.group for sample in known} - {""}}

    def found(name: str, ids: list[str], kind: str | None, is_dicom: bool = False) -> _Source:
        # DICOM's study and series ids are unique, and show one patient even if each file got a new patient id.
        is_uid = is_dicom and kind != PATIENT
        merges = kind == PATIENT or not dataset.has_group_column
        return _Source(
            name,
            _stored(_usable(ids, kind in trusted), kind),
            merges=merges,
            merges_patients=is_uid,
            is_column=not is_dicom,
        )

    def columns(of_patients: bool) -> Iterator[_Source]:
        for title, cells in dataset.id_columns.items():
            if ((kind := hash_kind_of_title(title)) == PATIENT) == of_patients:
                by_file = {_slide_or_file(path): cell for path, cell in cells.items()}
                yield found(f"the column {title}", [by_file.get(file, "") for file in files], kind)

    if dataset.has_group_column:
        # A column that is merely called `group` may be finer than the table's patients.
        has_patients = any(hash_kind_of_title(title) == PATIENT for title in dataset.id_columns)
        is_named = bool(settings.group or settings.group_pattern) or not has_patients
        yield _Source(dataset.grouped_by, [dataset.samples[row].group for row in rows], is_named)
    tags = _read_dicom_ids(files) if tag else None
    if tag and tags:
        if settings.group and not any(tags[tag]):
            raise NoSuchIds
        ids = _usable(tags[tag], may_be_one=True) if settings.finds_groups else tags[tag]
        yield _Source(f"DICOM's {tag}", _stored(ids, DICOM_ID_TAGS[tag]), is_named=True)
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
        from lookalike.data.images.dicom import read_ids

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


def _stored(ids: list[str], kind: str | None) -> list[str]:
    hashes = hashes_of(ids, kind) if kind else {}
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


def _files_of(sample: Sample) -> list[Path]:
    return files_of(sample.item) if sample.images else [_slide_or_file(sample.path)]


def _path_to_match(sample: Sample, root: Path) -> Path:
    """A pattern must not part the tiles of a slide, or the files of a folder that one row of a table lists."""
    return root / sample.group if sample.group and not box_of(sample.path) else _slide_or_file(sample.path)


def _slide_or_file(path: Path) -> Path:
    return path.parent if box_of(path) else path


def _say_what_was_used(dataset: Dataset) -> None:
    if not (groups := {sample.group for sample in dataset.samples} - {""}):
        return
    sentences = [
        f"{'Found' if dataset.groups_were_found else 'Using'} {len(groups):,} groups, by {dataset.grouped_by}."
    ]
    if blank := sum(not sample.group for sample in dataset.samples):
        sentences.append(f"{blank:,} images have no id, and each is a group of its own.")
    if any(map(hash_kind, groups)):
        sentences.append("Only keyed hashes of patient ids and DICOM's ids are stored.")
    if dataset.groups_were_found:
        sentences.append("To change that, pass --group COLUMN, --group-pattern or --group none.")
    note(" ".join(sentences))
