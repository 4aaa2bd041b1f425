"""Write the results of `inspect`: a page on what a data set holds, and a CSV file of every problem that was found."""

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
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError, counted, without_names
from lookalike.io.reader import UnreadableImage
from lookalike.report.drawing import jpeg_url, render
from lookalike.report.new_split import new_split_command
from lookalike.report.summary import shown_name
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.atomic import write_text
from lookalike.storage.manifest import reason_without_names
from lookalike.storage.run_folder import RunFolder, findings_beside
from lookalike.storage.spreadsheet import write_csv

_COLUMNS = ("kind", "finding", "path", "label", "group", "split", "reason", "remedy")

_MOST_PAIRS, _SIDE = 60, 220


@dataclass(frozen=True)
class Listing:
    """All problems of one kind that an inspection found, with their remedy."""

    kind: str
    remedy: str
    count: int
    files: list[dict[str, str]]
    """One row for each file involved. Files that belong to the same problem have the same `finding` number."""

    def table(self, name_of: Callable[[str], str], class_names: Callable[[str], str]) -> TextTable:
        forms: dict[str, Callable[[str], str]] = {"path": name_of, "label": class_names}
        keys = [key for key in _COLUMNS[1:-1] if any(file.get(key) for file in self.files)]
        rows = [[Cell(forms.get(key, str)(file[key]), is_text=True) for key in keys] for file in self.files]
        return TextTable(
            self.kind, [{"path": "File", "finding": "No."}.get(key, key.capitalize()) for key in keys], rows
        )


def _listings_of(inspection: Inspection, number_of: Callable[[str], str] | None) -> list[Listing]:
    """Return one listing for each kind of problem. With `number_of`, paths and group ids are replaced by numbers."""
    dataset, path_of, groups = inspection.dataset, number_of or str, {"": ""}

    def file(number: int, row: int) -> dict[str, str]:
        case = dataset.cases[row]
        group = groups.setdefault(case.group, f"group {len(groups)}") if number_of else case.group
        cells = {"path": path_of(str(case.path)), "label": case.label, "group": group, "split": case.split}
        return {"finding": str(number)} | cells

    unreadable = [
        {"finding": str(number), "path": path_of(path), "reason": reason_without_names(reason) if number_of else reason}
        for number, (path, reason) in enumerate(dataset.skipped.items(), 1)
    ]
    return [Listing(UNREADABLE, UNREADABLE_REMEDY, len(unreadable), unreadable)] * bool(unreadable) + [
        Listing(
            problem.kind,
            problem.remedy,
            len(problem.sets),
            [file(n, row) for n, rows in enumerate(problem.sets, 1) for row in rows],
        )
        for problem in problems_of(inspection)
    ]


def _write_findings(listings: list[Listing], page: Path) -> None:
    rows = [{"kind": listing.kind, "remedy": listing.remedy} | file for listing in listings for file in listing.files]
    write_csv(findings_beside(page), rows, _COLUMNS)


def check_findings_file(page: Path, overwrite: bool) -> None:
    """Raise an error if the CSV file beside the page would overwrite anything but an earlier list of findings."""
    file, header = findings_beside(page), ",".join(_COLUMNS).encode()
    if file.is_dir() or (file.exists() and not overwrite and not file.read_bytes().startswith(header)):
        raise LookalikeError(
            f"{file} already exists, and holds no list of findings from an earlier `lookalike inspect`. Choose "
            "another -o."
        )


@dataclass(frozen=True)
class _ShownCase:
    picture: str
    name: str
    case: Case


def summary_lines(summary: dict[str, Any], class_name: Callable[[str], str] = str) -> list[str]:
    """Return the summary of an inspection as lines of text, for the terminal and for the page."""

    def listed(counts: dict[str, int], most: int = 10) -> str:
        listing = [f"{name} {count:,}" for name, count in Counter(counts).most_common(most)]
        return ", ".join(listing) + (f" and {len(counts) - most:,} more" if len(counts) > most else "")

    sizes = dict.fromkeys("×".join(map(str, summary["sizes"][end])) for end in ("smallest", "largest"))
    sets = summary["duplicates"]
    skipped, in_cases = summary["passed_over"], summary["images_in_cases"]
    none_found = "none found. If a patient has several images, pass --group or --group-pattern"
    ungrouped = f"one for each {'case' if in_cases else 'image'}" if summary["grouped_by"] else none_found
    lines = {
        "Cases": in_cases and f"{summary['images']:,}",
        "Images": f"{in_cases or summary['images']:,} of {' to '.join(sizes)} pixels"
        + f" ({listed(summary['formats'])})" * (not in_cases),
        summary["label_kind"].capitalize(): listed(
            {class_name(label): count for label, count in summary["classes"].items()}
        )
        or "none given",
        "Groups": f"{summary['groups']:,}" if summary["groups"] < summary["images"] else ungrouped,
        "Grouped by": summary["grouped_by"],
        "Splits": listed(summary["splits"]) or "none given",
        "Unreadable": f"{len(summary['unreadable']):,}",
        "Skipped": skipped and f"{counted(sum(skipped.values()), 'file')} ({listed(skipped)})",
        "Duplicates": f"{sum(map(len, sets)):,} images in {counted(len(sets), 'set')}" if sets else "0",
        "Sets with several labels": sets and f"{len(summary['label_conflicts']):,}",
        "Groups and sets that cross splits": summary["splits"] and f"{len(summary['leaks']):,}",
        "Classes too small to evaluate": summary["classes"] and f"{len(summary['small_classes']):,}",
    }
    return [f"{title}: {text}" for title, text in lines.items() if text]


def write_inspection(
    inspection: Inspection, settings: DataSettings, target: Path, hide_names: bool, class_names: ClassNames
) -> dict[str, Any]:
    """Write the inspection page and the CSV file of problems beside it, and return the summary that the page shows."""
    source, run = Path(settings.source), RunFolder(target.parent)
    dataset, summary, root = inspection.dataset, inspection.facts(), source if source.is_dir() else source.parent
    summary["grouped_by"] = dataset.grouped_by
    numbers: dict[str, str] = {}

    def number(path: str) -> str:
        """Return the name that hides this path, such as "file 3". A path gets the same name wherever it is listed."""
        return numbers.setdefault(path, f"file {len(numbers) + 1}")

    def name_of(path: str) -> str:
        """Return the path relative to the data folder, so that a shared page does not reveal the data's location."""
        return str(Path(path).relative_to(root) if Path(path).is_relative_to(root) else Path(path).name)

    @cache
    def shown(row: int) -> _ShownCase:
        case = dataset.cases[row]
        try:
            picture = jpeg_url(cover_of(case.input, inspection.window, _SIDE), _SIDE)
        except UnreadableImage:
            picture = ""
        return _ShownCase(picture, (number if hide_names else name_of)(str(case.path)), case)

    shown_label = partial(dataset.kind.shown, name_of=class_names)
    summary = _without_paths(summary, number) if hide_names else summary
    listings = _listings_of(inspection, number if hide_names else None)
    _write_findings(listings, target)
    sections = [
        (title, len(pairs), [(pair, shown(pair.first), shown(pair.second)) for pair in _sample_pairs(pairs)])
        for title, pairs in _pairs_by_kind(inspection).items()
        if pairs
    ]
    text = render(
        "inspection.html",
        run_name=shown_name(run) if run.marker.exists() and not hide_names else "",
        source="these data" if hide_names else source.name,
        summary=summary_lines(summary, class_names),
        warnings=summary["warnings"],
        new_split=new_split_command(settings, inspection.window, hide_names) if summary["leaks"] else "",
        classes=_class_table(inspection, summary, class_names) if summary["classes"] else None,
        class_names=shown_label,
        shows_groups=not hide_names,
        group_sizes=Counter(map(len, rows_sharing(dataset, "group"))),
        listings=[(listing, listing.table(name_of, shown_label)) for listing in listings],
        findings_file=findings_beside(target).name,
        sections=sections,
    )
    write_text(target, text)
    return summary


def _without_paths(summary: dict[str, Any], number: Callable[[str], str]) -> dict[str, Any]:
    reasons = {number(path): reason_without_names(reason) for path, reason in summary["reasons"].items()}
    sets = {
        key: [list(map(number, paths)) for paths in summary[key]] for key in ("duplicates", "label_conflicts", "leaks")
    }
    warnings = list(dict.fromkeys(map(without_names, summary["warnings"])))
    faults = {number(path): case_faults for path, case_faults in summary["case_faults"].items()}
    return (
        summary | sets | {"case_faults": faults, "unreadable": list(reasons), "reasons": reasons, "warnings": warnings}
    )


def _pairs_by_kind(inspection: Inspection) -> dict[str, list[Pair]]:
    kinds: dict[str, list[Pair]] = {"with different labels": [], "across splits": [], "of other kinds": []}
    conflicts, leaks, others = kinds.values()
    for pair in sorted(inspection.pairs, key=lambda pair: -pair.likeness):
        a, b = (inspection.dataset.cases[row] for row in (pair.first, pair.second))
        (conflicts if a.label != b.label else leaks if a.split != b.split else others).append(pair)
    return kinds if conflicts or leaks else {"": others}


def _sample_pairs(pairs: list[Pair]) -> list[Pair]:
    """Return an evenly spaced sample of the pairs, which are sorted from the most certain duplicate to the least."""
    count = min(len(pairs), _MOST_PAIRS)
    return [pairs[index * (len(pairs) - 1) // max(1, count - 1)] for index in range(count)]


def _class_table(inspection: Inspection, summary: dict[str, Any], class_names: ClassNames) -> TextTable:
    dataset, small = inspection.dataset, set(summary["small_classes"])
    counts, groups = class_counts(dataset), dataset.groups_of_classes()
    rows = [
        [
            Cell(class_names(label)),
            Cell(f"{count:,}"),
            Cell(f"{groups[label]:,}", "too few to evaluate" if label in small else ""),
            *(Cell(f"{counts[label, split]:,}") for split in summary["splits"]),
        ]
        for label, count in summary["classes"].items()
    ]
    noun, counting = dataset.kind.wording.noun, dataset.kind.wording.counting
    header = [noun.capitalize(), "Images", "Groups, with duplicates joined", *summary["splits"]]
    return TextTable(f"Each {noun}", header, rows, [counting] if counting else [])
