"""Results, on stdout."""

import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lookalike.report.tables import TextTable, protocol_tables

_WIDTH_OF_A_LOG = 160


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
    for table in protocol_tables(metrics):
        print_table(table)
    if "spectral_decay" not in metrics:
        print("Without labels, no class can be scored. The report shows the images by likeness.")
        return
    print(f"Brackets hold 95% intervals. Spectral decay: {metrics['spectral_decay']:.2f}.")
    if subspaces := metrics.get("subspaces"):
        print(f"Subspaces: K = {len(subspaces)}, of {' + '.join(str(own['size']) for own in subspaces)} dimensions.")
