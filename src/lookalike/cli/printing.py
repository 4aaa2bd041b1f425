"""Prints results to stdout, as JSON or as tables."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lookalike.report.prediction_tables import answer_tables, subgroup_remarks, subgroup_tables
from lookalike.report.tables import TextTable, explained, leak_tables, protocol_tables

_WIDTH_OF_A_LOG, _MAX_ROWS = 160, 60
_LEFT_TO_THE_REPORT = (
    *("recall_at_2", "recall_at_4", "map_at_r", "paper_map", "nmi", "f1"),
    *("same_group_recall_at_1", "own_group_allowed"),
)
# The terms that the tables use and the summary does not explain.
_DEFINED_IN_THE_TERMINAL = ("differential_coverage", "unfamiliar_share", "model_on_same_gallery")
_MORE_SENSITIVE = (
    "To fix a threshold for a sensitivity, run `lookalike evaluate RUN --positive NAMES --sensitivity 0.9`. To have "
    "rare labels named more often, run `lookalike predict` with --priors equal."
)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


def print_table(table: TextTable) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_OF_A_LOG
    columns = (
        Column(title, justify="right" if index else "left", overflow="fold") for index, title in enumerate(table.header)
    )
    shown = Table(*columns, box=box.SIMPLE_HEAD)
    for row in table.rows:
        shown.add_row(*(Text.assemble(cell.value, (f" ({cell.detail})" if cell.detail else "", "dim")) for cell in row))
    console.print(table.title, style="bold")
    console.print(shown)


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(metrics)
        return
    _print_summary(metrics)
    print_alarms(metrics["alarms"])


def print_alarms(alarms: list[str]) -> None:
    """Print the alarms again after the tables, which may have pushed the earlier warnings off the screen."""
    for alarm in alarms:
        Console(markup=False, emoji=False, highlight=False, soft_wrap=True).print(alarm, style="bold red")


def _print_summary(metrics: dict[str, Any]) -> None:
    """Print the main results in sentences, and then the tables that a reader needs first. The report has the rest."""
    from lookalike.report.summary import summary_lines

    # The metrics of `score` have no protocols and no report, so their table is printed whole.
    has_report = "protocols" in metrics
    if lines := summary_lines(metrics) if has_report else []:
        print(*lines, "", sep="\n")
    searches = protocol_tables(metrics, _LEFT_TO_THE_REPORT if has_report else ())
    for table in (*answer_tables(metrics).values(), *subgroup_tables(metrics), *searches, *leak_tables(metrics)):
        if len(table.rows) <= _MAX_ROWS:
            print_table(table)
    if subgroups := metrics.get("subgroups"):
        print(
            f"The subgroups are by {', '.join(subgroups)}. ▲ and ▼ mark differences that are larger than noise.",
            *subgroup_remarks(metrics),
            sep="\n",
        )
    if not has_report:
        print(f"Brackets hold 95% intervals. Spectral decay: {metrics['spectral_decay']:.2f}.")
    elif lines or "with_leaks" in metrics:
        used = {*metrics, *metrics["protocols"].get("against_training", ())}
        for note in explained((name for name in _DEFINED_IN_THE_TERMINAL if name in used), metrics):
            print(note)
        if "equal_priors" in metrics and "operating_point" not in metrics:
            print(_MORE_SENSITIVE)
        print("Brackets hold 95% intervals. The report and --json have more metrics.")
    else:
        print("Without labels, no class can be scored. The report shows the images arranged by similarity.")
