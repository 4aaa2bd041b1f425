"""Writing a comparison in each of its formats."""

import re
from pathlib import Path
from typing import Any

from lookalike.report.comparison import plots
from lookalike.report.comparison.files import write_tables
from lookalike.report.comparison.tables import comparison_records, comparison_remarks, comparison_tables
from lookalike.report.drawing import publish, style
from lookalike.report.rendering import render
from lookalike.storage.atomic import write_text
from lookalike.storage.versions import write_json


def write_comparison(result: dict[str, Any], out: Path) -> None:
    tables, remarks, rows = comparison_tables(result), comparison_remarks(result), result["rows"]
    write_json(out / "comparison.json", "comparison", result)
    write_tables(out, tables, remarks, comparison_records(result))
    with style():
        overview = publish(plots.overview(rows), out / "figures" / "overview")
        sweeps = {
            key: publish(plots.sweep(rows, key), out / "figures" / f"sweep-{re.sub(r'[^a-z]+', '-', key)}")
            for key in dict.fromkeys(key for row in rows for key in row["varied"])
        }
    page = render(
        "comparison.html", data=result["data"], tables=tables, remarks=remarks, overview=overview, sweeps=sweeps
    )
    write_text(out / "comparison.html", page)
