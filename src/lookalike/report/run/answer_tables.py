"""The answers of `predict` as tables: overall, for each class, and beside those on the run's own test split."""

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
