"""The tables of a model that predicts a number: its errors overall, and in each range of the true values."""

from typing import Any

from lookalike.data.nouns import nouns_of
from lookalike.report.tables import SPLIT_NAMES, Cell, TextTable, explained, heading_of, metric_cell

_OVERALL = (
    *("mean_error", "mean_error_of_median", "error_reduction", "mean_signed_error", "root_mean_square_error"),
    *("r_squared", "interval_coverage", "interval_width", "unfamiliar_share"),
)
_OF_A_RANGE = ("mean_error", "mean_signed_error", "interval_coverage")


def error_table(metrics: dict[str, Any]) -> TextTable:
    names = [name for name in _OVERALL if name in metrics]
    return TextTable(
        f"Predictions of {metrics['target']} for the {SPLIT_NAMES[metrics['split']]} {nouns_of(metrics).cases}",
        ["", "Value"],
        [[Cell(heading_of(name)), metric_cell(metrics, name)] for name in names],
        explained(names, metrics),
    )


def range_table(metrics: dict[str, Any]) -> TextTable:
    names = [name for name in _OF_A_RANGE if name in metrics]
    rows = [
        [Cell(label), Cell(f"{scores['images']:,}"), *(metric_cell(scores, name) for name in names)]
        for label, scores in metrics["errors_per_range"].items()
    ]
    note = (
        "A regression draws its values towards the middle, so some positive bias at low true values and some negative "
        "bias at high ones is expected. The intervals aim at 90% over all ranges together, and not in each."
    )
    header = ["True value", nouns_of(metrics).cases.capitalize(), *map(heading_of, names)]
    return TextTable("Predictions for each range of true values", header, rows, [note])
