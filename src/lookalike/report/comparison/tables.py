"""A comparison as tables and plain sentences."""

from statistics import mean, stdev
from typing import Any

from lookalike.report.tables import METRIC_NAMES, SPLIT_NAMES, Cell, TextTable

JUDGED = ("recall_at_1", "balanced_recall_at_1", "nmi")
# Key → its title, its scale and its decimals.
_COLUMNS = {
    name: (METRIC_NAMES[name], 100, 1)
    for name in ("recall_at_1", "balanced_recall_at_1", "map_at_r", "nmi", "same_group_recall_at_1")
}
_COLUMNS |= {"spectral_decay": ("Decay", 1, 2)}
_COSTS = {"subspaces": ("K", ".3g"), "seconds": ("Time, s", ".0f"), "peak_gigabytes": ("Peak, GB", ".1f")}


def comparison_tables(result: dict[str, Any]) -> list[TextTable]:
    columns = {key: column for key, column in _COLUMNS.items() if all(key in row["values"] for row in result["rows"])}
    rows = [
        [Cell(row["name"]), Cell(str(len(row["seeds"]) or "–"))]
        + [Cell(_spread(row["values"][key], scale, decimals)) for key, (_, scale, decimals) in columns.items()]
        + [
            Cell(format(mean(row["values"][key]), form) if key in row["values"] else "–")
            for key, (_, form) in _COSTS.items()
        ]
        for row in result["rows"]
    ]
    title = (
        f"{result['queries']:,} {SPLIT_NAMES[result['split']]} images of {result['data']} against each other, "
        f"after {result['steps']:,} steps on {result['backbone']}: mean ± deviation over seeds"
    )
    tables = [TextTable(title, ["", "Seeds", *(column[0] for column in (columns | _COSTS).values())], rows)]
    if compared := [row for row in result["rows"] if row["differences"]]:
        rows = [[Cell(row["name"]), *(_difference(row["differences"][name]) for name in JUDGED)] for row in compared]
        title = f"Points against {result['baseline']}, with paired 95% intervals"
        tables.append(TextTable(title, ["", *(METRIC_NAMES[name] for name in JUDGED)], rows))
    return tables


def comparison_remarks(result: dict[str, Any]) -> list[str]:
    remarks = []
    compared = [row for row in result["rows"] if row["differences"]]
    if same := [
        row["name"] for row in compared if all(row["differences"][n]["verdict"] == "within noise" for n in JUDGED)
    ]:
        remarks.append(f"Within noise of {result['baseline']} on all three metrics: {'; '.join(same)}.")
    if not compared:
        remarks.append(f"The baseline {result['baseline']} has no result, so no differences are given.")
    if any(len(row["seeds"]) == 1 for row in result["rows"]):
        remarks.append(
            "With one seed an interval covers the choice of images but not the luck of training, so it is too narrow."
        )
    if len(compared) > 2:
        remarks.append("Of twenty differences that are only noise, about one is called better or worse.")
    if result["split"] == "test":
        remarks.append("To choose among these rows, compare --on val; the best row of a test table is optimistic.")
    failures = [f"{one['name']}, seed {one['seed']}, failed: {one['reason']}" for one in result["failures"]]
    return [*failures, *remarks, *result["warnings"]]


def comparison_records(result: dict[str, Any]) -> list[dict[str, Any]]:
    """For a spreadsheet: every metric, unrounded and as a fraction."""
    records = []
    for row in result["rows"]:
        record = {"name": row["name"], "seeds": len(row["seeds"])}
        for key, values in row["values"].items():
            record |= {key: mean(values), f"{key}_deviation": stdev(values) if len(values) > 1 else None}
        for key, found in row["differences"].items():
            record |= {f"{key}_difference": found["mean"], f"{key}_verdict": found["verdict"]}
            record |= dict(zip((f"{key}_difference_low", f"{key}_difference_high"), found["interval"], strict=True))
        records.append(record)
    return records


def _spread(values: list[float], scale: float, decimals: int) -> str:
    deviation = f" ± {scale * stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{scale * mean(values):.{decimals}f}{deviation}"


def _difference(found: dict[str, Any]) -> Cell:
    middle, low, high = (f"{100 * value:+.1f}".replace("-", "−") for value in (found["mean"], *found["interval"]))
    return Cell(f"{middle} {found['verdict']}", f"{low} to {high}")
