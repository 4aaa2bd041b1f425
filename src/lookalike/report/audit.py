"""Write the results of `audit`: a page with the most doubtful cases and their neighbours, and complete CSV lists."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from lookalike.data.class_names import ClassNames
from lookalike.errors import without_names
from lookalike.evaluation.audit import STRONG_DOUBT, Audit, Doubt
from lookalike.report.drawing import jpeg_url, render
from lookalike.report.summary import shown_name
from lookalike.report.tables import Cell, TextTable, percent
from lookalike.storage.atomic import write_text
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.spreadsheet import write_csv

PAGE = "audit.html"
_MOST_DOUBTS, _MOST_OUTLIERS, _SIDE = 100, 30, 160


@dataclass(frozen=True)
class _ShownCase:
    picture: str
    name: str
    label: str
    split: str


def write_audit(audit: Audit, run: RunFolder, names: ClassNames) -> None:
    cases, hide_names = audit.cases, run.hides_names
    labels = [
        _record(audit, doubt.row, suggested=doubt.suggested, probability=doubt.probability, score=doubt.score)
        for doubt in audit.doubts
    ]
    write_csv(
        run.audit / "labels.csv", labels, ["path", "label", "group", "split", "suggested", "probability", "score"]
    )
    outliers = [_record(audit, row, distance=distance) for row, distance in audit.outliers]
    write_csv(run.audit / "outliers.csv", outliers, ["path", "label", "group", "split", "distance"])

    @cache
    def shown(row: int) -> _ShownCase:
        name = "" if hide_names else cases[row].path.name
        return _ShownCase(
            jpeg_url(audit.images[row], _SIDE), name, audit.kind.shown(cases[row].label, names), cases[row].split
        )

    def with_neighbours(row: int) -> list[_ShownCase]:
        return [shown(row), *(shown(other) for other, _ in audit.neighbours[row])]

    doubtful = [doubt for doubt in audit.doubts if doubt.suggested != cases[doubt.row].label][:_MOST_DOUBTS]
    page = render(
        "audit.html",
        labelled=len(audit.doubts),
        run_name=shown_name(run),
        kind=audit.kind,
        strong=sum(doubt.score > STRONG_DOUBT for doubt in audit.doubts),
        threshold=STRONG_DOUBT,
        by_class=_class_table(audit, doubtful, names),
        doubts=[(doubt, audit.kind.shown(doubt.suggested, names), with_neighbours(doubt.row)) for doubt in doubtful],
        outlier_count=len(audit.outliers),
        outliers=[with_neighbours(row) for row, _ in audit.outliers[:_MOST_OUTLIERS]],
        has_groups=audit.has_groups,
        warnings=list(map(without_names, audit.warnings)) if hide_names else audit.warnings,
    )
    write_text(run.audit / PAGE, page)


def _class_table(audit: Audit, shown: list[Doubt], names: ClassNames) -> TextTable:
    """Return how many labels of each class are strongly doubted, and how many are among the doubts that are `shown`."""
    kind, of_class = audit.kind, defaultdict(list)
    for doubt in audit.doubts:
        for name in kind.parts(audit.cases[doubt.row].label):
            of_class[name].append(doubt)
    on_page = Counter(name for doubt in shown for name in kind.parts(audit.cases[doubt.row].label))
    rows = []
    for name in kind.in_order(of_class):
        strong, count = [doubt for doubt in of_class[name] if doubt.score > STRONG_DOUBT], len(of_class[name])
        commonest = Counter(doubt.suggested for doubt in strong).most_common(1)
        numbers = f"{count:,}", f"{len(strong):,}", percent(len(strong) / count), f"{on_page[name]:,}"
        suggested = kind.shown(commonest[0][0], names) if commonest else "–"
        rows.append([Cell(names(name)), *map(Cell, numbers), Cell(suggested, is_text=True)])
    noun = kind.wording.noun
    header = [f"Given {noun}", "Cases", "Doubted", "Doubted, %", "Shown below", "Commonest suggestion"]
    notes = [f"A case counts as doubted if its doubt score is above {STRONG_DOUBT:.0%}.", kind.wording.counting]
    return TextTable(f"Doubts by {noun}", header, rows, list(filter(None, notes)))


def _record(audit: Audit, row: int, **scores: Any) -> dict[str, Any]:
    """Return the CSV row of one case, with the given scores and the paths and labels of its neighbours."""
    case = audit.cases[row]
    record = {"path": str(case.path), "label": case.label, "group": case.group, "split": case.split} | scores
    for rank, (other, _) in enumerate(audit.neighbours[row], 1):
        neighbour = audit.cases[other]
        record |= {f"neighbour_{rank}": str(neighbour.path), f"neighbour_{rank}_label": neighbour.label}
    return record
