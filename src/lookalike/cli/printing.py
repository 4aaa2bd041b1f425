"""Prints results to stdout, as JSON or as tables."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lookalike.report.prediction_tables import answer_tables, subgroup_remarks, subgroup_tables
from lookalike.report.tables import TextTable, leak_tables, protocol_tables

_WIDTH_OF_A_LOG, _MAX_ROWS = 160, 60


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
    _print_tables(metrics)
    print_alarms(metrics["alarms"])


def print_alarms(alarms: list[str]) -> None:
    """Print the alarms again after the tables, which may have pushed the earlier warnings off the screen."""
    for alarm in alarms:
        Console(markup=False, emoji=False, highlight=False, soft_wrap=True).print(alarm, style="bold red")


def _print_tables(metrics: dict[str, Any]) -> None:
    for table in protocol_tables(metrics):
        print_table(table)
    for table in (*answer_tables(metrics).values(), *subgroup_tables(metrics), *leak_tables(metrics)):
        if len(table.rows) <= _MAX_ROWS:
            print_table(table)
    if subgroups := metrics.get("subgroups"):
        print(
            f"The subgroups are by {', '.join(subgroups)}. ▲ and ▼ mark differences that are larger than noise.",
            *subgroup_remarks(metrics),
            sep="\n",
        )
    if "spectral_decay" not in metrics:
        is_scored = "with_leaks" in metrics or metrics["split"] == "other"
        print(
            "Brackets hold 95% intervals."
            if is_scored
            else "Without labels, no class can be scored. The report shows the images arranged by similarity."
        )
        return
    print(f"Brackets hold 95% intervals. Spectral decay: {metrics['spectral_decay']:.2f}.")
    if subspaces := metrics.get("subspaces"):
        print(
            f"Subspaces: K = {len(subspaces)}, of {' + '.join(str(subspace['size']) for subspace in subspaces)} "
            "dimensions."
        )
