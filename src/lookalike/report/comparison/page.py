"""Writing a comparison in each of its formats."""

import re
from pathlib import Path
from typing import Any

from lookalike.report.comparison import plots
from lookalike.report.comparison.files import write_tables
from lookalike.report.comparison.tables import (
    comparison_records,
    comparison_remarks,
    comparison_tables,
    comparison_warnings,
    ranked,
)
from lookalike.report.drawing import publish, style
from lookalike.report.rendering import render
from lookalike.storage.atomic import write_text
from lookalike.storage.versions import write_json


def write_comparison(result: dict[str, Any], out: Path) -> None:
    tables, remarks, rows = comparison_tables(result), comparison_remarks(result), result["rows"]
    write_json(out / "comparison.json", "comparison", result)
    warnings, judged = comparison_warnings(result), result["judged"]
    write_tables(out, tables, result["alarms"], warnings, remarks, comparison_records(result))
    with style():
        overview = publish(plots.overview(ranked(rows), judged), out / "figures" / "overview")
        sweeps = {
            key: publish(plots.sweep(rows, key, judged), out / "figures" / f"sweep-{re.sub(r'[^a-z]+', '-', key)}")
            for key in dict.fromkeys(key for row in rows for key in row["varied"])
        }
    page = render(
        "comparison.html",
        alarms=result["alarms"],
        folds=result["folds"],
        warnings=warnings,
        tables=tables,
        remarks=remarks,
        overview=overview,
        sweeps=sweeps,
    )
    write_text(out / "comparison.html", page)
