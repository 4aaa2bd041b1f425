"""The files that every comparison has beside its page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lookalike.report.markup import latex, markdown, markdown_text
from lookalike.report.tables import TextTable
from lookalike.storage.atomic import write_text
from lookalike.storage.spreadsheet import write_csv


def write_tables(
    out: Path, tables: list[TextTable], warnings: list[str], remarks: list[str], records: Sequence[Mapping[str, Any]]
) -> None:
    write_csv(out / "comparison.csv", [{**record, "warnings": " ".join(warnings)} for record in records])
    write_text(out / "comparison.tex", "\n".join(latex(table, warnings) for table in tables))
    points = (f"- {markdown_text(remark)}" for remark in (*warnings, *remarks))
    write_text(out / "comparison.md", "\n".join([*map(markdown, tables), *points, ""]))
