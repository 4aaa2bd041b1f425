"""Every finding of an inspection, as tables and as a CSV file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lookalike.data.checks.inspection import Inspection
from lookalike.data.checks.problems import UNREADABLE, UNREADABLE_REMEDY, problems_of
from lookalike.errors import LookalikeError
from lookalike.report.tables import Cell, TextTable
from lookalike.storage.reasons import kind_of
from lookalike.storage.run_folder import findings_beside
from lookalike.storage.spreadsheet import write_csv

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
