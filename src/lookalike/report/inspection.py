"""The page and the list of findings that `inspect` writes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from lookalike.checks.duplicates import Pair
from lookalike.checks.inspection import UNREADABLE, UNREADABLE_REMEDY, Inspection, problems_of
from lookalike.data.cases import cover_of
from lookalike.data.class_names import ClassNames
from lookalike.data.dataset import Case, class_counts, rows_sharing
from lookalike.errors import LookalikeError, without_names
from lookalike.io.reader import UnreadableImage
from lookalike.report.drawing import jpeg_url, render
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.atomic import write_text
from lookalike.storage.manifest import kind_of
from lookalike.storage.run_folder import findings_beside
from lookalike.storage.spreadsheet import write_csv

# --- Every finding of an inspection, as tables and as a CSV file.

_COLUMNS = ("kind", "finding", "path", "label", "group", "split", "reason", "remedy")


@dataclass(frozen=True)
class Listing:
    kind: str
    remedy: str
    count: int
    files: list[dict[str, str]]
    """Those of one finding share its number."""

    def table(self, name_of: Callable[[str], str], class_names: Callable[[str], str]) -> TextTable:
        forms: dict[str, Callable[[str], str]] = {"path": name_of, "label": class_names}
        keys = [key for key in _COLUMNS[1:-1] if any(file.get(key) for file in self.files)]
        rows = [[Cell(forms.get(key, str)(file[key]), is_text=True) for key in keys] for file in self.files]
        return TextTable(
            self.kind, [{"path": "File", "finding": "No."}.get(key, key.capitalize()) for key in keys], rows
        )


def listings_of(inspection: Inspection, number_of: Callable[[str], str] | None) -> list[Listing]:
    """With `number_of`, a file's path is hidden behind a number, and so is its group."""
    dataset, path_of, groups = inspection.dataset, number_of or str, {"": ""}

    def file(number: int, row: int) -> dict[str, str]:
        case = dataset.cases[row]
        group = groups.setdefault(case.group, f"group {len(groups)}") if number_of else case.group
        facts = {"path": path_of(str(case.path)), "label": case.label, "group": group, "split": case.split}
        return {"finding": str(number)} | facts

    unreadable = [
        {"finding": str(number), "path": path_of(path), "reason": kind_of(reason) if number_of else reason}
        for number, (path, reason) in enumerate(dataset.skipped.items(), 1)
    ]
    return [Listing(UNREADABLE, UNREADABLE_REMEDY, len(unreadable), unreadable)] * bool(unreadable) + [
        Listing(
            one.kind, one.remedy, len(one.sets), [file(n, row) for n, rows in enumerate(one.sets, 1) for row in rows]
        )
        for one in problems_of(inspection)
    ]


def write_findings(listings: list[Listing], page: Path) -> None:
    rows = [{"kind": one.kind, "remedy": one.remedy} | file for one in listings for file in one.files]
    write_csv(findings_beside(page), rows, _COLUMNS)


def check_findings_file(page: Path, overwrite: bool) -> None:
    """An earlier list of findings is replaced along with its page."""
    file, header = findings_beside(page), ",".join(_COLUMNS).encode()
    if file.is_dir() or (file.exists() and not overwrite and not file.read_bytes().startswith(header)):
        raise LookalikeError(f"{file} already exists, and is no list of findings. Choose another -o.")


# --- The page that shows what a data set holds, with suspect pairs side by side.

_MOST_PAIRS, _SIDE = 60, 220


@dataclass(frozen=True)
class _Shown:
    picture: str
    name: str
    sample: Case


def summary_lines(facts: dict[str, Any], class_name: Callable[[str], str] = str) -> list[str]:
    def counted(counts: dict[str, int], most: int = 10) -> str:
        listing = [f"{name} {count:,}" for name, count in Counter(counts).most_common(most)]
        return ", ".join(listing) + (f" and {len(counts) - most:,} more" if len(counts) > most else "")

    sizes = dict.fromkeys("×".join(map(str, facts["sizes"][end])) for end in ("smallest", "largest"))
    sets = facts["duplicates"]
    passed, in_cases = facts["passed_over"], facts["images_in_cases"]
    none_found = "none found. If a patient has several images, pass --group or --group-pattern"
    ungrouped = "one for each image" if facts["grouped_by"] else none_found
    lines = {
        "Cases": in_cases and f"{facts['images']:,}",
        "Images": f"{in_cases or facts['images']:,} of {' to '.join(sizes)} pixels"
        + f" ({counted(facts['formats'])})" * (not in_cases),
        facts["label_kind"].capitalize(): counted(
            {class_name(label): count for label, count in facts["classes"].items()}
        )
        or "none given",
        "Groups": f"{facts['groups']:,}" if facts["groups"] < facts["images"] else ungrouped,
        "Grouped by": facts["grouped_by"],
        "Splits": counted(facts["splits"]) or "none given",
        "Unreadable": f"{len(facts['unreadable']):,}",
        "Passed over": passed and f"{sum(passed.values()):,} files ({counted(passed)})",
        "Duplicates": f"{sum(map(len, sets)):,} images in {len(sets):,} sets" if sets else "0",
        "Sets with several labels": sets and f"{len(facts['label_conflicts']):,}",
        "Groups and sets that cross splits": facts["splits"] and f"{len(facts['leaks']):,}",
        "Classes too small to evaluate": facts["classes"] and f"{len(facts['small_classes']):,}",
    }
    return [f"{title}: {text}" for title, text in lines.items() if text]


def write_inspection(
    inspection: Inspection, source: Path, target: Path, hide_names: bool, class_names: ClassNames
) -> dict[str, Any]:
    """With the list of its findings beside it. Returns the facts that it shows."""
    dataset, facts, root = inspection.dataset, inspection.facts(), source if source.is_dir() else source.parent
    facts["grouped_by"] = dataset.grouped_by
    numbers: dict[str, str] = {}

    def number(path: str) -> str:
        """The same wherever a file is listed."""
        return numbers.setdefault(path, f"file {len(numbers) + 1}")

    def name_of(path: str) -> str:
        """A page gets passed on, so it does not say where the data lie."""
        return str(Path(path).relative_to(root) if Path(path).is_relative_to(root) else Path(path).name)

    @cache
    def shown(row: int) -> _Shown:
        case = dataset.cases[row]
        try:
            picture = jpeg_url(cover_of(case.input, inspection.window, _SIDE), _SIDE)
        except UnreadableImage:
            picture = ""
        return _Shown(picture, (number if hide_names else name_of)(str(case.path)), case)

    shown_label = partial(dataset.kind.shown, name_of=class_names)
    facts = _without_paths(facts, number) if hide_names else facts
    listings = listings_of(inspection, number if hide_names else None)
    write_findings(listings, target)
    sections = [
        (title, len(pairs), [(pair, shown(pair.first), shown(pair.second)) for pair in _spread(pairs)])
        for title, pairs in _pairs_by_kind(inspection).items()
        if pairs
    ]
    text = render(
        "inspection.html",
        source="these data" if hide_names else source.name,
        summary=summary_lines(facts, class_names),
        warnings=facts["warnings"],
        classes=_class_table(inspection, facts, class_names) if facts["classes"] else None,
        class_names=shown_label,
        shows_groups=not hide_names,
        group_sizes=Counter(map(len, rows_sharing(dataset, "group"))),
        listings=[(one, one.table(name_of, shown_label)) for one in listings],
        findings_file=findings_beside(target).name,
        sections=sections,
    )
    write_text(target, text)
    return facts


def _without_paths(facts: dict[str, Any], number: Callable[[str], str]) -> dict[str, Any]:
    reasons = {number(path): kind_of(reason) for path, reason in facts["reasons"].items()}
    sets = {
        key: [list(map(number, paths)) for paths in facts[key]] for key in ("duplicates", "label_conflicts", "leaks")
    }
    warnings = list(dict.fromkeys(map(without_names, facts["warnings"])))
    faults = {number(path): own for path, own in facts["case_faults"].items()}
    return facts | sets | {"case_faults": faults, "unreadable": list(reasons), "reasons": reasons, "warnings": warnings}


def _pairs_by_kind(inspection: Inspection) -> dict[str, list[Pair]]:
    kinds: dict[str, list[Pair]] = {"with different labels": [], "across splits": [], "of other kinds": []}
    conflicts, leaks, others = kinds.values()
    for pair in sorted(inspection.pairs, key=lambda pair: -pair.likeness):
        a, b = (inspection.dataset.cases[row] for row in (pair.first, pair.second))
        (conflicts if a.label != b.label else leaks if a.split != b.split else others).append(pair)
    return kinds if conflicts or leaks else {"": others}


def _spread(pairs: list[Pair]) -> list[Pair]:
    """From the surest to the most doubtful."""
    count = min(len(pairs), _MOST_PAIRS)
    return [pairs[index * (len(pairs) - 1) // max(1, count - 1)] for index in range(count)]


def _class_table(inspection: Inspection, facts: dict[str, Any], class_names: ClassNames) -> TextTable:
    dataset, small = inspection.dataset, set(facts["small_classes"])
    counts, groups = class_counts(dataset), dataset.groups_of_classes()
    rows = [
        [
            Cell(class_names(label)),
            Cell(f"{count:,}"),
            Cell(f"{groups[label]:,}", "too few to evaluate" if label in small else ""),
            *(Cell(f"{counts[label, split]:,}") for split in facts["splits"]),
        ]
        for label, count in facts["classes"].items()
    ]
    noun, counting = dataset.kind.wording.noun, dataset.kind.wording.counting
    header = [noun.capitalize(), "Images", "Groups, with duplicates joined", *facts["splits"]]
    return TextTable(f"Each {noun}", header, rows, [counting] if counting else [])
