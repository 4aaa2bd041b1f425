"""The files that every comparison has beside its page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lookalike.report.markup import latex, markdown, markdown_text
from lookalike.report.tables import TextTable
from lookalike.storage.atomic import write_text
from lookalike.storage.spreadsheet import write_csv


def write_tables(out: Path, tables: list[TextTable], remarks: list[str], records: Sequence[Mapping[str, Any]]) -> None:
    write_csv(out / "comparison.csv", records)
    write_text(out / "comparison.tex", "\n".join(map(latex, tables)))
    points = (f"- {markdown_text(remark)}" for remark in remarks)
    write_text(out / "comparison.md", "\n".join([*map(markdown, tables), *points, ""]))
