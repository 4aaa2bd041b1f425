"""The files that every comparison has beside its page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lookalike.report.markup import latex, markdown, markdown_text
from lookalike.report.tables import TextTable
from lookalike.storage.atomic import write_text
from lookalike.storage.spreadsheet import write_csv


def write_tables(
    out: Path,
    tables: list[TextTable],
    alarms: list[str],
    warnings: list[str],
    remarks: list[str],
    records: Sequence[Mapping[str, Any]],
) -> None:
    """The `warnings` include the `alarms`, which open the Markdown file."""
    write_csv(out / "comparison.csv", [{**record, "warnings": " ".join(warnings)} for record in records])
    write_text(out / "comparison.tex", "\n".join(latex(table, warnings) for table in tables))
    opening = (f"**{markdown_text(alarm)}**\n" for alarm in alarms)
    points = (f"- {markdown_text(remark)}" for remark in (*warnings, *remarks) if remark not in alarms)
    write_text(out / "comparison.md", "\n".join([*opening, *map(markdown, tables), *points, ""]))
