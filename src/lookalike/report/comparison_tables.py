"""Turn the result of `compare` into tables, warnings and remarks."""

from collections import Counter
from statistics import mean, stdev
from typing import Any

from lookalike.report.tables import METRIC_NAMES, NO_GROUPS, SPLIT_NAMES, SYNTHETIC, Cell, TextTable, explained, signed

Row = dict[str, Any]
_GRADED_METRICS = ("ndcg_at_10", "kappa", "auroc", "balanced_accuracy", "recall_at_1")
_SEARCH_METRICS = ("recall_at_1", "balanced_recall_at_1", "map_at_r", "nmi", "same_group_recall_at_1")
_PREDICTION_METRICS = ("accuracy", "balanced_accuracy", "auroc", "recall_at_1", "balanced_recall_at_1", "nmi")
_COSTS = {"subspaces": ("K", ".3g"), "seconds": ("Time, s", ".0f"), "peak_gigabytes": ("Peak, GB", ".1f")}


def comparison_tables(result: dict[str, Any]) -> list[TextTable]:
    images = f"images in {result['folds']} folds"
    if not result["folds"]:
        images = f"{SPLIT_NAMES[result['split']]} images against each other"
    title = (
        f"{result['queries']:,} {images}, after {result['steps']:,} steps on {result['backbone']}: "
        f"mean ± deviation over {'folds and seeds' if result['folds'] else 'seeds'}"
    )
    tables = [_ranking(result, title, with_costs=True), *_differences(result, result["baseline"], "")]
    if whole := result["with_leaks"]:
        title = f"All {whole['queries']:,} images, with those that leak"
        tables += [_ranking(whole, title, with_costs=False), *_differences(whole, result["baseline"], " with leaks")]
    return tables


def comparison_warnings(result: dict[str, Any]) -> list[str]:
    """Return the warnings that must be shown with a comparison's metrics in every output format."""
    warnings = [
        f"{failure['name']}, seed {failure['seed']}, failed: {failure['reason']}" for failure in result["failures"]
    ]
    warnings += [SYNTHETIC] * result["synthetic"] + [NO_GROUPS] * (not result["has_groups"]) + result["warnings"]
    if not result["folds"] and any(len(row["seeds"]) == 1 for row in result["rows"]):
        warnings.append(
            "With one seed, the intervals cover the sampling of images but not the variation between trainings, so "
            "they are too narrow."
        )
    return warnings


def comparison_remarks(result: dict[str, Any]) -> list[str]:
    compared, remarks = [row for row in result["rows"] if row["differences"]], []
    if same := [
        row["name"]
        for row in compared
        if all(row["differences"][name]["corrected_verdict"] == "within noise" for name in result["judged"])
    ]:
        remarks.append(f"Within noise of {result['baseline']} on every metric that was tested: {'; '.join(same)}.")
    if not compared:
        remarks.append(f"The baseline {result['baseline']} has no result, so no differences are given.")
    if result["folds"]:
        remarks.append(
            "Each fold chose its model on a separate validation split. The best row's score is a little "
            "optimistic, since that row was picked from several."
        )
    elif result["split"] == "test":
        remarks.append(
            "To choose among these methods, run the comparison with --on val. A test score is optimistic if it was "
            "used to pick the best method."
        )
    return remarks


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
            record[f"{key}_{kind}difference_low"], record[f"{key}_{kind}difference_high"] = difference[
                f"{kind}interval"
            ]
    return record | {key: row[key] for key in ("rank", "tied_with_best", "dimensions")}


def _ranking(result: dict[str, Any], title: str, with_costs: bool) -> TextTable:
    rows = ranked(result["rows"])
    offered: tuple[str, ...] = _PREDICTION_METRICS if "auroc" in result["judged"] else _SEARCH_METRICS
    offered = _GRADED_METRICS if "ndcg_at_10" in result["judged"] else offered
    names = [name for name in offered if all(name in row["values"] for row in rows)]
    columns = {
        "": [row["name"] for row in rows],
        "Rank": [f"{row['rank']}{'*' * row['tied_with_best']}" for row in rows],
    } | {METRIC_NAMES[name]: [_mean_and_deviation(row["values"][name], 100, 1) for row in rows] for name in names}
    notes = [
        f"Metrics are percentages. Rank is by {METRIC_NAMES[result['judged'][0]]}, and * marks the best row and the "
        "rows that are within noise of it, after correcting for the comparison of all pairs of rows."
    ]
    if with_costs:
        ((dimensions, count),) = Counter(row["dimensions"] for row in rows if row["seeds"]).most_common(1) or [(0, 0)]
        if count > 1:
            columns["Decay"] = [
                _mean_and_deviation(row["values"]["spectral_decay"], 1, 2) if row["dimensions"] == dimensions else "–"
                for row in rows
            ]
            notes.append(
                f"Decay: the spectral decay. It is given only for the rows with {dimensions} dimensions, since it "
                "cannot be compared between embeddings of different sizes."
            )
        columns["Seeds"] = [str(len(set(row["seeds"])) or "–") for row in rows]
        for key, (heading, form) in _COSTS.items():
            columns[heading] = [format(mean(row["values"][key]), form) if key in row["values"] else "–" for row in rows]
        notes += [
            "K: the number of trained subspaces. Time: the time for training and validation, without filling the "
            "caches."
        ]
        notes += explained(names, {})
    return TextTable(
        title, list(columns), [list(map(Cell, line)) for line in zip(*columns.values(), strict=True)], notes
    )


def _differences(result: dict[str, Any], baseline: str, which: str) -> list[TextTable]:
    judged = result["judged"]
    rows = [
        [Cell(row["name"]), *(_difference(row["differences"][name]) for name in judged)]
        for row in ranked(result["rows"])
        if row["differences"]
    ]
    title = (
        f"Points against {baseline}{which}, with paired 95% intervals for {result['comparisons']} comparisons at once"
    )
    return [TextTable(title, ["", *(METRIC_NAMES[name] for name in judged)], rows)] if rows else []


def _mean_and_deviation(values: list[float], scale: float, decimals: int) -> str:
    deviation = f" ± {scale * stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{scale * mean(values):.{decimals}f}{deviation}"


def _difference(difference: dict[str, Any]) -> Cell:
    low, high = map(signed, difference["corrected_interval"])
    return Cell(f"{signed(difference['mean'])} {difference['corrected_verdict']}", f"{low} to {high}")
