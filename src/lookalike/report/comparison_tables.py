"""Turn the result of `compare` into tables."""

import math
from collections import Counter
from dataclasses import replace
from statistics import mean, stdev
from typing import Any

from lookalike.data.nouns import nouns_of
from lookalike.metrics.trivial import METRIC_TITLES
from lookalike.report.tables import (
    IN_OWN_UNIT,
    METRIC_NAMES,
    SPLIT_NAMES,
    Cell,
    TextTable,
    explained,
    heading_of,
    metric_text,
    signed_text,
)

Row = dict[str, Any]
_NOT_JUDGED = ("map_at_r", "same_group_recall_at_1")
_COSTS = {
    "subspaces": ("Subspaces", ".3g"),
    "seconds": ("Training time, s", ".0f"),
    "peak_gigabytes": ("Peak memory, GB", ".1f"),
}


def comparison_tables(result: dict[str, Any]) -> list[TextTable]:
    """Return the ranking and the differences from the baseline, and the same two tables with any leaked images."""
    cases = nouns_of(result).cases
    title = f"Results on {result['queries']:,} {SPLIT_NAMES[result['split']]} {cases}"
    if result["folds"]:
        title = f"Results on {result['queries']:,} {cases} in {result['folds']} folds"
    if any(len(row["seeds"]) > 1 for row in result["rows"]):
        title += f": mean ± standard deviation over {'folds and seeds' if result['folds'] else 'seeds'}"
    if result.get("finished_runs"):
        return [_ranking(result, title), *(_pair(result, row) for row in result["rows"] if row["differences"])]
    tables = [_ranking(result, title), *_differences(result, result["baseline"], "")]
    if whole := result["with_leaks"]:
        title = f"Results with leaks, on all {whole['queries']:,} {cases} (only to compare with work that kept them)"
        tables += [replace(_ranking(whole, title), notes=()), *_differences(whole, result["baseline"], ", with leaks")]
    return [*tables, _details(result)]


def comparison_records(result: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the rows of comparison.csv, which hold every metric as an unrounded fraction."""
    records = list(map(_record, result["rows"]))
    for record, whole in zip(records, (result["with_leaks"] or {}).get("rows", ()), strict=False):
        repeated = ("name", "seeds", "dimensions", *_COSTS)
        record |= {f"{key}_with_leaks": value for key, value in _record(whole).items() if not key.startswith(repeated)}
    return records


def ranked(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["rank"])


def _record(row: Row) -> dict[str, Any]:
    record = {"name": row["name"], "seeds": len(set(row["seeds"]))}
    for key, values in row["values"].items():
        record |= {key: mean(values), f"{key}_deviation": stdev(values) if len(values) > 1 else None}
    for key, difference in row["differences"].items():
        record[f"{key}_difference"] = difference["mean"]
        for kind in ("", "corrected_"):
            record[f"{key}_{kind}verdict"] = difference[f"{kind}verdict"]
            low, high = difference[f"{kind}interval"]
            record |= {f"{key}_{kind}difference_low": low, f"{key}_{kind}difference_high": high}
    return record | {key: row[key] for key in ("rank", "tied_with_best", "dimensions")}


def scale_of(name: str) -> int:
    """Return the factor by which a metric is multiplied to be shown: 100 for a fraction, and 1 for an error."""
    return 1 if name in IN_OWN_UNIT else 100


def _ranking(result: dict[str, Any], title: str) -> TextTable:
    rows, names = ranked(result["rows"]), result["judged"]
    columns = {
        "": [row["name"] for row in rows],
        "Rank": [f"{row['rank']}{'*' * row['tied_with_best']}" for row in rows],
    } | {heading_of(name): [_mean_and_deviation(name, row["values"][name]) for row in rows] for name in names}
    rank = (
        f"Rank is by {METRIC_TITLES[names[0]]}. A star marks the rows that may be the best: the row of rank 1, and "
        "each row that is not significantly worse than that one."
    )
    return _table_of(title, columns, [rank, *explained(names, result)])


def _details(result: dict[str, Any]) -> TextTable:
    """Return the table of each row's costs, and of the metrics that are not tested."""
    rows = ranked(result["rows"])
    names = [name for name in _NOT_JUDGED if all(name in row["values"] for row in rows)]
    columns = {"": [row["name"] for row in rows], "Seeds": [str(len(set(row["seeds"])) or "–") for row in rows]}
    for key, (heading, form) in _COSTS.items():
        columns[heading] = [format(mean(row["values"][key]), form) if key in row["values"] else "–" for row in rows]
    columns |= {heading_of(name): [_mean_and_deviation(name, row["values"][name]) for row in rows] for name in names}
    notes = [
        "Subspaces: into how many separately trained parts a method divides its description of an image. A part for "
        "appearance, which is not trained, is not counted.",
        "The training time includes validation. It excludes the work that all methods share: reading the images, and "
        "passing them through the layers of the network that are not trained.",
        *explained(names, result),
    ]
    ((dimensions, count),) = Counter(row["dimensions"] for row in rows if row["seeds"]).most_common(1) or [(0, 0)]
    if count > 1:
        columns["Spectral decay"] = [
            f"{mean(row['values']['spectral_decay']):.2f}" if row["dimensions"] == dimensions else "–" for row in rows
        ]
        notes.append(
            "Spectral decay: how unevenly the embedding uses its dimensions, where 0 is evenly. It is given only for "
            f"the rows with {dimensions} dimensions, since it cannot be compared between sizes."
        )
    return _table_of("Costs and further metrics", columns, notes)


def _differences(result: dict[str, Any], baseline: str, which: str) -> list[TextTable]:
    judged = result["judged"]
    rows = [
        [Cell(row["name"]), *(_difference(name, row["differences"][name]) for name in judged)]
        for row in ranked(result["rows"])
        if row["differences"]
    ]
    notes = [
        f"Each cell is the row's result minus that of “{baseline}”, in percentage points where the metric is a "
        "percentage. The brackets hold 95% confidence intervals, widened for the number of cells in this table. "
        "“Within noise” means that the interval includes 0, and not that the two are equal."
    ]
    if any(cell.detail.startswith("too few") for row in rows for cell in row):
        notes.append("A cell has no interval if its result varied too much among so few trainings.")
    header = ["", *(METRIC_NAMES[name] for name in judged)]
    return [TextTable(f"Differences from {baseline}{which}", header, rows, notes)] if rows else []


def _pair(result: dict[str, Any], row: Row) -> TextTable:
    """Return the table of one finished run's differences from the baseline, with a line for each metric."""
    lines = [
        [
            Cell(heading_of(name)),
            Cell(signed_text(name, gap["mean"])),
            *(Cell(_span(name, gap[key])) for key in ("interval", "corrected_interval")),
            Cell(gap["corrected_verdict"], is_text=True),
        ]
        for name in result["judged"]
        for gap in [row["differences"][name]]
    ]
    notes = [
        "Differences of percentages are in percentage points. Quote the 95% interval only for a single metric that "
        "you chose before seeing the results. The corrected intervals are wider, because one of many comparisons can "
        "look significant by chance, and the verdict rests on them. “Within noise” means "
        "that the corrected interval includes 0, and not that the two models are equal."
    ]
    header = ["", "Difference", "95% interval", "Corrected interval", "Verdict"]
    return TextTable(f"“{row['name']}” minus “{result['baseline']}”", header, lines, notes)


def _table_of(title: str, columns: dict[str, list[str]], notes: list[str]) -> TextTable:
    lines = [list(map(Cell, line)) for line in zip(*columns.values(), strict=True)]
    return TextTable(title, list(columns), lines, notes)


def _mean_and_deviation(name: str, values: list[float]) -> str:
    return metric_text(name, mean(values)) + (f" ± {metric_text(name, stdev(values))}" if len(values) > 1 else "")


def _span(name: str, interval: list[float]) -> str:
    """Return an interval as text, cut to the differences that two percentages can have."""
    limit = math.inf if name in IN_OWN_UNIT else 1
    return " to ".join(signed_text(name, max(-limit, min(limit, end))) for end in interval)


def _difference(name: str, gap: dict[str, Any]) -> Cell:
    if gap["too_few"]:
        return Cell(signed_text(name, gap["mean"]), f"too few {gap['too_few']} to tell")
    return Cell(f"{signed_text(name, gap['mean'])} {gap['corrected_verdict']}", _span(name, gap["corrected_interval"]))
