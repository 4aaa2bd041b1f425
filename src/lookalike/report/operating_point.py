"""The tables and sentences about a model's operating point, its predictions with equal priors, and a recalibration."""

from statistics import mean
from typing import Any

from lookalike.data.nouns import nouns_of
from lookalike.errors import counted, some_of
from lookalike.metrics.trivial import kind_of
from lookalike.report.tables import (
    METRIC_NAMES,
    SPLIT_NAMES,
    Cell,
    TextTable,
    class_name,
    metric_cell,
    percent,
    shown_metrics,
)

RATE_NAMES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}
_MOST_NAMED, _MOST_CLASSES = 5, 25


def positive_name(metrics: dict[str, Any]) -> str:
    """Return the positive classes in words, such as "bcc or mel"."""
    names = [class_name(metrics, label) for label in metrics["operating_point"]["positive"]]
    if len(names) > _MOST_NAMED:
        is_all = len(names) == len(metrics["answers_per_class"])
        return f"any {kind_of(metrics).wording.noun}" if is_all else f"any of {some_of(names, _MOST_NAMED)}"
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def goal_of(point: dict[str, Any]) -> str:
    """Return what the threshold was chosen for, such as "a sensitivity of 90%"."""
    ((rate, level),) = point["chosen_for"].items()
    return f"a {rate} of {100 * level:g}%"


def threshold_text(point: dict[str, Any]) -> str:
    """Return a threshold in percent, with enough digits to tell it from 0 and from 100."""
    value = 100 * point["threshold"]
    return f"{value:.2g}" if value < 1 else f"{value:.1f}" if value < 99 else f"{value:.6g}"


def basis_of(metrics: dict[str, Any]) -> str:
    """Return the sentences that say how the threshold was chosen."""
    point, nouns = metrics["operating_point"], nouns_of(metrics)
    # Imported late, since `--help` must not load NumPy.
    from lookalike.metrics.operating_points import DECIDING_SIDE

    side = DECIDING_SIDE[next(iter(point["chosen_for"]))]
    source = "cross-validation" if metrics["split"] == "folds" else "validation set"
    source = "recalibration sample" if metrics.get("is_recalibrated") else source
    cases = counted(point["chosen_on"]["images"], f"{side} {nouns.case}", f"{side} {nouns.cases}")
    sentences = [f"The threshold was chosen for {goal_of(point)}, on the {cases} of the {source}."]
    if point["is_extrapolated"]:
        sentences.append("They were too few for that goal, so the threshold is extrapolated and may miss it.")
    if metrics.get("unfamiliar_share"):
        sentences.append(f"{nouns.cases.capitalize()} that are unlike the training {nouns.cases} count as {side}.")
    if metrics["split"] == "val":
        sentences.append("The same data are scored here, so they meet the goal by design.")
    if metrics["split"] == "folds":
        sentences.append(f"Each {nouns.case} is scored here at a threshold that was chosen without its {nouns.group}.")
    return " ".join(sentences)


def rate_cells(point: dict[str, Any]) -> list[Cell]:
    """Return the cells of the sensitivity, the specificity and the predictive values, with a dash if one is unknown."""
    return [Cell("–") if point.get(name) is None else metric_cell(point, name) for name in RATE_NAMES]


def count_cells(point: dict[str, Any]) -> list[Cell]:
    """Return the cells of the numbers of truly positive and truly negative cases."""
    sides = ("true_positives", "false_negatives"), ("true_negatives", "false_positives")
    return [Cell(f"{sum(point.get(name, 0) for name in side):,}") for side in sides]


def operating_point_tables(metrics: dict[str, Any]) -> dict[str, TextTable]:
    """Return the table of the rates at each threshold, and the table of the decisions against the truth."""
    if not (point := metrics.get("operating_point")):
        return {}
    nouns, name, of_findings = nouns_of(metrics), positive_name(metrics), point.get("per_finding", {})
    points = [(name, point), *((class_name(metrics, label), entry) for label, entry in of_findings.items())]
    rows = [
        [
            Cell(title),
            Cell(threshold_text(entry) + "*" * entry["is_extrapolated"]),
            *count_cells(entry),
            *rate_cells(entry),
        ]
        for title, entry in points
    ]
    notes = [
        nouns.reword(
            "An image is called positive if its probability reaches the threshold. "
            "Sensitivity: the share of the positive images that were called positive. Specificity: the share "
            "of the negative images that were called negative. PPV and NPV, the positive and negative predictive "
            "values: the shares of the positive and of the negative calls that were right. PPV and NPV hold only "
            "where positive images are as common as here."
        )
    ]
    if any(entry["is_extrapolated"] for _, entry in points):
        notes.append("A star marks a threshold that was extrapolated from too few patients, and may miss the goal.")
    if of_findings:
        notes.append("Each row is a separate decision.")
        if rare := [class_name(metrics, label) for label in point["positive"] if label not in of_findings]:
            notes.append(f"These findings were too rare to get a threshold: {some_of(rare, _MOST_CLASSES)}.")
    header = ["Positive for", "Threshold, %", f"Positive {nouns.cases}", f"Negative {nouns.cases}"]
    header += [f"{title}, %" for title in RATE_NAMES.values()]
    counts = [
        [Cell("Truly positive"), Cell(f"{point['true_positives']:,}"), Cell(f"{point['false_negatives']:,}")],
        [Cell("Truly negative"), Cell(f"{point['false_positives']:,}"), Cell(f"{point['true_negatives']:,}")],
    ]
    title = f"Decisions on {name} for the {SPLIT_NAMES[metrics['split']]} {nouns.cases}"
    return {
        "operating_point": TextTable(f"The operating point for {goal_of(point)}", header, rows, notes),
        "decisions": TextTable(title, [nouns.cases.capitalize(), "Called positive", "Called negative"], counts),
    }


def mean_rates(metrics: dict[str, Any]) -> dict[str, list[float]]:
    """Return the mean sensitivity and specificity, each with the usual and with equal priors.

    The result is empty for classes, whose accuracy and balanced accuracy already show the cost and the gain.
    """
    if "equal_priors" not in metrics or kind_of(metrics).mean_sensitivity:
        return {}
    usual, equal = metrics["answers_per_class"], metrics["equal_priors"]["answers_per_class"]
    return {
        name: [mean(system[label][name] for label in labels) for system in (usual, equal)]
        for name in ("sensitivity", "specificity")
        if (labels := [label for label in equal if name in equal[label]])
    }


def equal_priors_table(metrics: dict[str, Any]) -> TextTable:
    """Return the accuracies and rates of the usual predictions, beside those with equal priors."""
    systems, kind = (metrics, metrics["equal_priors"]), kind_of(metrics)
    names = shown_metrics(("accuracy", "balanced_accuracy"), metrics)
    rows = [
        [Cell(METRIC_NAMES[name]), *(metric_cell(system, name) for system in systems)]
        for name in names
        if name in systems[1]
    ]
    rows += [
        [Cell(f"{RATE_NAMES[name]}, mean over the {kind.name}"), *(Cell(percent(value)) for value in values)]
        for name, values in mean_rates(metrics).items()
    ]
    if len(labels := metrics["equal_priors"]["answers_per_class"]) <= _MOST_CLASSES:
        rows += [
            [Cell(f"Sensitivity: {class_name(metrics, label)}")]
            + [metric_cell(system["answers_per_class"][label], "sensitivity") for system in systems]
            for label in labels
        ]
    source = "recalibration sample" if metrics.get("is_recalibrated") else "data that the model was developed with"
    note = (
        f"A prior is how common the model takes a {kind.wording.noun} to be before it has seen the "
        f"{nouns_of(metrics).case}. The usual priors are the frequencies in the {source}. Equal priors ignore "
        f"those frequencies, so the model names rare {kind.name} more often, at the cost of more false alarms."
    )
    return TextTable("The effect of equal priors", ["%", "Usual priors", "Equal priors"], rows, [note])


def recalibration_table(result: dict[str, Any]) -> TextTable:
    """Return the metrics on a recalibration's sample, before and after."""
    systems = result["before"], result["after"]
    names = shown_metrics(
        ("mean_error", "accuracy", "balanced_accuracy", "calibration_error", "unfamiliar_share"), result
    )
    rows = [
        [Cell(METRIC_NAMES[name] + ", %" * (name != "mean_error")), *(metric_cell(system, name) for system in systems)]
        for name in names
        if name in systems[0]
    ]
    if any(points := [system.get("operating_point", {}) for system in systems]):
        rows.append([Cell("Threshold, %"), *(Cell(threshold_text(point) if point else "–") for point in points)])
        rows += [
            [Cell(f"{title}, %"), *cells]
            for title, *cells in zip(RATE_NAMES.values(), *map(rate_cells, points), strict=True)
        ]
    note = (
        "The values after the recalibration are cross-validated by group. A recalibration cannot make the model tell "
        "images apart any better, so check the new run on further images with `lookalike evaluate`."
    )
    return TextTable(f"The sample of {counted(result['images'], 'image')}", ["", "Before", "After"], rows, [note])
