"""The tables of a model's predictions: overall, for each class and for each subgroup."""

from collections.abc import Iterator
from typing import Any

from lookalike.metrics.trivial import kind_of, useless_predictions
from lookalike.report.tables import (
    METRIC_NAMES,
    SPLIT_NAMES,
    Cell,
    TextTable,
    class_name,
    explained,
    metric_cell,
    percent,
    signed,
)

# --- The answers of `predict` as tables: overall, for each class, and beside those on the run's own test split.

_OVERALL = (
    "accuracy",
    "balanced_accuracy",
    "auroc",
    "kappa",
    "calibration_error",
    "differential_coverage",
    "unfamiliar_share",
)
_OF_A_CLASS = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "positive_predictive_value": "PPV",
    "negative_predictive_value": "NPV",
    "auroc": "AUROC",
    "coverage": "In the differential",
}
_FLATTERING = {"calibration_error", "differential_coverage"}
_MOST_MISTAKES = 3


def answer_tables(metrics: dict[str, Any]) -> dict[str, TextTable]:
    """Those that these metrics have."""
    makers = {
        "accuracy" if "accuracy" in metrics else "unfamiliar_share": _overall,
        "answers_per_class": _of_classes,
        "unknown_classes": _of_unknown_classes,
        "change_from_test": _change,
    }
    return {key: make(metrics) for key, make in makers.items() if metrics.get(key, {}) != {}}


def mistakes(metrics: dict[str, Any], of_class: dict[str, Any]) -> str:
    """What a class's images are taken for."""
    shares = [(class_name(metrics, label), share) for label, share in of_class["taken_for"].items()][:_MOST_MISTAKES]
    shares += [("no answer", share) for share in [of_class.get("unfamiliar_share")] if share]
    return ", ".join(f"{name} ({share:.0%})" if share >= 0.005 else f"{name} (<1%)" for name, share in shares)


def gap_cell(gap: dict[str, Any]) -> Cell:
    low, high = map(signed, gap["interval"])
    return Cell(f"{signed(gap['value'] - gap['against'])} {gap['verdict']}", f"{low} to {high}")


def _overall(metrics: dict[str, Any]) -> TextTable:
    titles = METRIC_NAMES | {"differential_coverage": f"True {kind_of(metrics).wording.noun} in the differential"}
    cells = {name: metric_cell(metrics, name) for name in _OVERALL if name in metrics}
    if useless_predictions(metrics):
        # A constant answer can be well calibrated, and a differential of all classes always holds the true one.
        cells |= dict.fromkeys(
            cells.keys() & _FLATTERING, Cell("–", "left out, since a constant answer would score well too")
        )
    rows = [[Cell(f"{titles[name]}, %"), cell] for name, cell in cells.items()]
    if "mean_error" in metrics:
        rows.append([Cell("Mean error, in grades"), metric_cell(metrics, "mean_error")])
    if "differential_size" in metrics:
        rows.append(
            [
                Cell(f"{kind_of(metrics).name.capitalize()} in the differential, on average"),
                Cell(f"{metrics['differential_size']:.2f}"),
            ]
        )
    title = f"The answers for the {SPLIT_NAMES[metrics['split']]} images"
    return TextTable(
        title,
        ["", "Model"],
        rows,
        explained((name for name in (*_OVERALL, "mean_error") if name in metrics), metrics),
    )


def _of_classes(metrics: dict[str, Any]) -> TextTable:
    each = metrics["answers_per_class"]
    names = [name for name in _OF_A_CLASS if any(name in own for own in each.values())]
    rows = [
        [Cell(class_name(metrics, label)), Cell(f"{own['images']:,}"), *(metric_cell(own, name) for name in names)]
        for label, own in each.items()
    ]
    notes = explained(("class_auroc" if name == "auroc" else name for name in names), metrics)
    noun = kind_of(metrics).wording.noun
    return TextTable(
        f"The answers for each {noun}, %",
        [noun.capitalize(), "Images", *map(_OF_A_CLASS.__getitem__, names)],
        rows,
        notes,
    )


def _of_unknown_classes(metrics: dict[str, Any]) -> TextTable:
    rows = [
        [
            Cell(class_name(metrics, label)),
            Cell(f"{own['images']:,}"),
            Cell(mistakes(metrics, own) or "–", is_text=True),
        ]
        for label, own in metrics["unknown_classes"].items()
    ]
    return TextTable(
        f"{kind_of(metrics).name.capitalize()} that the model does not know",
        [kind_of(metrics).wording.noun.capitalize(), "Images", "Taken for"],
        rows,
        [kind_of(metrics).wording.unknown_classes],
    )


def _change(metrics: dict[str, Any]) -> TextTable:
    change = metrics["change_from_test"]
    order = [name for name in (*_OVERALL, "ndcg_at_10", "recall_at_1", "balanced_recall_at_1") if name in change]
    gaps = {METRIC_NAMES[name]: change[name] for name in order}
    gaps |= {f"Sensitivity: {class_name(metrics, label)}": gap for label, gap in change["sensitivity"].items()}
    rows = [
        [Cell(title), Cell(percent(gap["against"])), Cell(percent(gap["value"])), gap_cell(gap)]
        for title, gap in gaps.items()
    ]
    notes = [
        "The balanced metrics are means over the classes that both have. The others also change with the mix of "
        "classes. R@1 is against the training images. "
        "Unfamiliar images raise the differential's coverage. Each interval holds 95% on its own."
    ]
    own = "folds" if change["split"] == "folds" else "test split"
    return TextTable(f"Change from the run's own {own}", ["%", f"Own {own}", "These data", "Change"], rows, notes)


# --- Subgroups as tables, and what stands out among them as sentences.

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
