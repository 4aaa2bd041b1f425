"""Writing a comparison of masks in each of its formats."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from lookalike.report.comparison.files import write_tables
from lookalike.report.drawing import publish, style
from lookalike.report.masks.plots import sources_plot, threshold_curves
from lookalike.report.masks.tables import mask_comparison_remarks, mask_comparison_table, mask_comparison_warnings
from lookalike.report.rendering import render
from lookalike.storage.atomic import write_text
from lookalike.storage.versions import write_json


def without_examples(result: dict[str, Any]) -> dict[str, Any]:
    """The examples are only there to be drawn."""
    return result | {"rows": [{key: row[key] for key in row if key != "examples"} for row in result["rows"]]}


def write_mask_comparison(result: dict[str, Any], examples: Sequence[tuple[Image.Image, Any]], out: Path) -> None:
    table, remarks, rows = mask_comparison_table(result), mask_comparison_remarks(result), result["rows"]
    write_json(out / "comparison.json", "mask comparison", without_examples(result))
    records = [
        {"source": row["name"], "threshold": row.get("threshold")}
        | {f"{kind}_{name}": row.get(kind, {}).get(name) for kind in ("raw", "refined") for name in ("dice", "iou")}
        for row in rows
    ]
    warnings = mask_comparison_warnings(result)
    write_tables(out, [table], result["alarms"], warnings, remarks, records)
    pictures = {}
    with style():
        if curves := {row["name"]: (row["curve"], row["threshold"]) for row in rows if row.get("curve")}:
            pictures["thresholds"] = publish(threshold_curves(curves), out / "figures" / "thresholds")
        if examples:
            drawn = sources_plot([row for row in rows if "examples" in row], examples)
            pictures["examples"] = publish(drawn, out / "figures" / "examples")
    write_text(
        out / "comparison.html",
        render(
            "mask_comparison.html",
            table=table,
            alarms=result["alarms"],
            warnings=warnings,
            remarks=remarks,
            pictures=pictures,
        ),
    )
