"""Subgroups as tables, and what stands out among them as sentences."""

from collections.abc import Iterator
from typing import Any

from lookalike.metrics.trivial import kind_of
from lookalike.report.tables import METRIC_NAMES, Cell, TextTable, class_name, metric_cell, percent

_MARKS = {"higher": "▲ ", "lower": "▼ "}
_MOST_CLASSES = 25


def subgroup_tables(metrics: dict[str, Any]) -> list[TextTable]:
    return [
        table for title, column in metrics.get("subgroups", {}).items() for table in _tables(metrics, title, column)
    ]


def subgroup_remarks(metrics: dict[str, Any]) -> list[str]:
    """A sentence for each subgroup that does worse beyond noise, and for each column that the embedding gives away."""
    remarks = []
    for title, column in metrics.get("subgroups", {}).items():
        for name, own in column["values"].items():
            gaps = {
                METRIC_NAMES[key]: own["gaps"][key] for key in kind_of(metrics).subgroup_metrics if key in own["gaps"]
            }
            for label, gap in own["gaps"].get("sensitivity", {}).items():
                gaps[f"Sensitivity for {class_name(metrics, label)}"] = gap
            if lower := [
                f"{metric} {percent(gap['value'])}% against {percent(gap['against'])}%"
                for metric, gap in gaps.items()
                if gap["verdict"] == "lower"
            ]:
                remarks.append(f"Where {title} is {name}, it does worse than for the others. {'; '.join(lower)}.")
        if column["intervals"].get("auroc_within_class", [0])[0] > 0.5:
            remarks.append(
                f"Among images of one class, the embedding tells {title} with an AUROC of "
                f"{percent(column['auroc_within_class'])}%. The model may be reading that, and not only the disease."
            )
    return remarks


def _tables(metrics: dict[str, Any], title: str, column: dict[str, Any]) -> Iterator[TextTable]:
    values = column["values"]
    names = [name for name in kind_of(metrics).subgroup_metrics if any(name in own for own in values.values())]
    rows = [
        [Cell(name), Cell(f"{own['images']:,}"), *(_marked(own, key, own["gaps"].get(key)) for key in names)]
        for name, own in values.items()
    ]
    told = metric_cell(column, "auroc_within_class")
    notes = [
        "▲ and ▼ mark a gap to all other images that is beyond noise, corrected for this column's "
        f"{column['comparisons']:,} comparisons. Accuracy and R@1 also change with a subgroup's mix of classes. "
        "The balanced metrics do not, but are of the classes that it has.",
        f"Among images of one class, a linear probe on the embedding tells {title} with an AUROC of {told.value}% "
        f"({told.detail}). Chance is 50%."
        if told.detail
        else f"There are too few cases to say whether the embedding tells {title} among images of one class.",
    ]
    notes += ["R@1 is against the training gallery."] * (column["protocol"] == "against_training")
    yield TextTable(f"By {title}, %", [title, "Images", *map(METRIC_NAMES.__getitem__, names)], rows, notes)

    labels = [label for label, own in metrics.get("answers_per_class", {}).items() if own["images"]]
    if 0 < len(labels) <= _MOST_CLASSES:
        rows = [[Cell(name), *(_sensitivity(own, label) for label in labels)] for name, own in values.items()]
        yield TextTable(f"Sensitivity by {title}, %", [title, *(class_name(metrics, one) for one in labels)], rows)


def _sensitivity(subgroup: dict[str, Any], label: str) -> Cell:
    own = subgroup.get("answers_per_class", {}).get(label, {})
    cell = _marked(own, "sensitivity", subgroup["gaps"]["sensitivity"].get(label))
    return Cell(cell.value, cell.detail and f"{cell.detail}; n={own['images']:,}")


def _marked(metrics: dict[str, Any], name: str, gap: dict[str, Any] | None) -> Cell:
    cell = metric_cell(metrics, name)
    return Cell(_MARKS.get(gap["verdict"] if gap else "", "") + cell.value, cell.detail)
