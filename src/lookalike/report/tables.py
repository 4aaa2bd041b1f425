"""Metrics as tables of text, for the terminal, web pages, Markdown and LaTeX."""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lookalike.data.nouns import nouns_of
from lookalike.errors import counted
from lookalike.metrics.trivial import kind_of

# The definitions of the metrics, which are printed under the tables. A kind of label may replace some of them.
TERMS = {
    "accuracy": "Accuracy: how often the likeliest class is the true one.",
    "balanced_accuracy": "Balanced accuracy: the mean of each class's sensitivity, so that a rare class counts as much "
    "as a common one.",
    "auroc": "Macro AUROC: how often an image of a class gets a higher probability for that class than an image of "
    "another class does, averaged over the classes. Guessing scores 50%.",
    "calibration_error": "Calibration error: the average gap between the probability of the predicted class and "
    "how often such predictions are right. Lower is better.",
    "differential_coverage": "Differential: the list of classes that the model cannot rule out for an image. It is "
    "meant to include the true class for 90% of the images of each class. A shorter list is more useful.",
    "unfamiliar_share": "Unfamiliar: the share of images that get no prediction, because they are unlike the training "
    "images. About 1% is normal even for images from the same source. Such an image counts as wrong "
    "and as negative for every class, and its differential holds every class.",
    "sensitivity": "Sensitivity: the share of a class's images that were predicted as that class.",
    "specificity": "Specificity: the share of all other images that were not predicted as that class.",
    "positive_predictive_value": "PPV (positive predictive value): how often the model is right when it predicts the "
    "{label}. A dash means that the {label} was never predicted.",
    "negative_predictive_value": "NPV (negative predictive value): how often an image truly lacks the {label} when the "
    "model does not predict it. PPV and NPV hold only where the {label} is as common as in these data.",
    "class_auroc": "AUROC: how often an image with the {label} gets a higher probability for that {label} than an "
    "image without it does.",
    "coverage": "In the differential: the share of the images with the {label} for which it was not ruled out.",
    "kappa": "Quadratic kappa: how well the expected grade, rounded, agrees with the true one. A miss by two grades "
    "counts four times as much as a miss by one grade. Guessing scores 0%.",
    "mean_error": "Mean error: by how many grades the prediction is off, on average.",
    "error_reduction": "Error reduction: by what share the mean error is below that of always answering the median.",
    "mean_signed_error": "Bias: the mean of the predicted minus the true value.",
    "r_squared": "R²: the share of the variance of the true values that the predictions explain.",
    "interval_coverage": "Each prediction has an interval that is meant to hold the true value for 90% of the images.",
    "ndcg_at_10": "nDCG@10 (normalised discounted cumulative gain): how well the labels of the ten nearest images "
    "match the query's. The best possible ten score 100%, and nearer images count more.",
    "recall_at_1": "R@1 (recall): how often the nearest image has the query's class.",
    "recall_at_2": "R@2, R@4 and R@10: like R@1, but it is enough that one of the nearest 2, 4 or 10 images is right.",
    "balanced_recall_at_1": "Balanced R@1: the mean of each class's R@1, so that a rare class counts as much as a "
    "common one.",
    "map_at_r": "MAP@R (mean average precision at R): how well the search ranks all images of the query's class "
    "above the others. If there are R such images, it checks the first R results, and counts the earlier ones more. "
    "It is 100% if all R are right.",
    "paper_map": "Papers' mAP: MAP@R as the code of some publications on metric learning computes it. Quote it only to "
    "compare with such work.",
    "same_group_recall_at_1": "Own group first: a separate test, in which the query may find other images of its own "
    "{group}. It is how often one of them then comes first. A high value shows that the search recognises the "
    "individual {group}, and not only its label.",
    "nmi": "NMI (normalised mutual information): the images are sorted by similarity into as many clusters as there "
    "are classes (k-means), without their labels. NMI is near 0% if the clusters are unrelated to the classes, and "
    "100% if each cluster is one class.",
    "f1": "F1: a second score of those clusters, and not of the predictions. It is 100% if every two images of one "
    "class share a cluster, and no two images of different classes do.",
    "untrained": "Untrained backbone: the published neural network that the training started from.",
    "commonest_class": "Always the commonest class: a trivial rule that ignores the query, and returns only images "
    "with the commonest label. For NMI and F1, it puts all images into one cluster. A dash marks a metric that was "
    "not computed for a column.",
    "model_on_same_gallery": "To save time, the untrained backbone searched only a sample of the training images. "
    "Compare it with the model's column for that same sample, but quote the column “Model” as the result.",
    "own_group_allowed": "The inflated column lets a query find its duplicates, and any images of its own {group}. "
    "That usually raises the scores. It is shown only because publications often report it, and should not be "
    "quoted as the model's result.",
}

METRIC_NAMES = {
    "ndcg_at_10": "nDCG@10",
    "recall_at_1": "R@1",
    "balanced_recall_at_1": "Balanced R@1",
    "recall_at_2": "R@2",
    "recall_at_4": "R@4",
    "recall_at_10": "R@10",
    "map_at_r": "MAP@R",
    "paper_map": "Papers' mAP",
    "same_group_recall_at_1": "Own group first",
    "nmi": "NMI",
    "f1": "F1",
    "sensitivity_at_threshold": "Sensitivity at the operating point",
    "specificity_at_threshold": "Specificity at the operating point",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auroc": "Macro AUROC",
    "kappa": "Quadratic kappa",
    "mean_error": "Mean error",
    "mean_error_of_median": "Mean error of always answering the median",
    "error_reduction": "Error reduction",
    "mean_signed_error": "Bias",
    "root_mean_square_error": "Root mean square error",
    "r_squared": "R²",
    "interval_coverage": "True value in the interval",
    "interval_width": "Mean width of the interval",
    "calibration_error": "Calibration error",
    "differential_coverage": "True class in the differential",
    "unfamiliar_share": "Unfamiliar",
}
IN_OWN_UNIT = ("mean_error", "mean_error_of_median", "mean_signed_error", "root_mean_square_error", "interval_width")
"""The metrics that are in the unit of the labels. All others are fractions, and are shown as percentages."""
SYNTHETIC = "These images are synthetic. The metrics show that the software works, and say nothing about real data."
NO_GROUPS = (
    "No patient or lesion ids were given or found. If a patient or lesion has several different images, those images "
    "may lie in different splits and may find each other in a search, which makes all metrics too high."
)
SET_NAMES = {"train": "training", "val": "validation", "test": "test"}
SPLIT_NAMES = SET_NAMES | {"other": "given", "all": "given", "folds": "held-out"}
_PREDICTIONS_BESIDE_LEAKS = ("mean_error", "accuracy", "balanced_accuracy", "auroc", "kappa")
_OTHERS_BESIDE_LEAKS = ("recall_at_1", "balanced_recall_at_1", "map_at_r", "dice", "iou")
_SYSTEMS = {
    "model": "Model",
    "untrained": "Untrained backbone",
    "commonest_class": "Always the commonest class",
    "model_on_same_gallery": "Model",
}

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "[": "{[}",
    "]": "{]}",
} | {character: f"\\{character}" for character in "&%$#_{}"}


@dataclass(frozen=True)
class Cell:
    value: str
    detail: str = ""
    is_text: bool = False


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    notes: Sequence[str] = ()
    """Sentences that are printed under the table."""


def percent(value: float) -> str:
    return f"{100 * value:.1f}"


def amount(value: float, beside: float | None = None) -> str:
    """Format a value in the labels' unit to three significant digits, or with the decimals of the value `beside` it."""
    size = abs(value if beside is None else beside)
    decimals = max(0, (2 if size >= 1 else 1) - math.floor(math.log10(size))) if size else 0
    return f"{value:z,.{decimals}f}".replace("-", "−")


def metric_text(name: str, value: float, percent_sign: str = "") -> str:
    return amount(value) if name in IN_OWN_UNIT else percent(value).replace("-", "−") + percent_sign


def signed_text(name: str, gap: float) -> str:
    """Format a difference in a metric with its sign, in percentage points or in the labels' unit."""
    return ("−" if gap < 0 else "+") + metric_text(name, abs(gap))


def heading_of(name: str) -> str:
    return METRIC_NAMES[name] + ", %" * (name not in IN_OWN_UNIT)


def explained(names: Iterable[str], metrics: dict[str, Any]) -> list[str]:
    """Return the definition of each named metric, worded for the kind of label that `metrics` was computed on."""
    terms = TERMS | {name: text.format(usual=TERMS.get(name)) for name, text in kind_of(metrics).wording.terms.items()}
    nouns, label = nouns_of(metrics), kind_of(metrics).wording.noun
    texts = (nouns.reword(terms[name]) for name in names if name in terms)
    return [text.replace("{group}", nouns.group).replace("{label}", label) for text in texts]


def shown_metrics(names: Iterable[str], metrics: dict[str, Any]) -> list[str]:
    """Return the names without those of the metrics that would mislead for this kind of label."""
    return [name for name in names if name not in kind_of(metrics).wording.misleading_metrics]


def class_name(metrics: dict[str, Any], label: str) -> str:
    return metrics.get("class_names", {}).get(label, label)


def metric_cell(metrics: dict[str, Any], name: str) -> Cell:
    """Return a table cell with a metric's value and its interval, or a dash if the metric is missing."""
    if name not in metrics:
        return Cell("–")
    values = [metrics[name], *metrics.get("intervals", {}).get(name, ())]
    # A bias can be close to 0, and is shown as precisely as the error.
    beside = metrics.get("mean_error") if name in IN_OWN_UNIT else None
    value, *ends = (metric_text(name, x) if beside is None else amount(x, beside) for x in values)
    return Cell(value, (" to " if min(values) < 0 else "–").join(ends))


def protocol_tables(metrics: dict[str, Any], left_out: Collection[str] = ()) -> list[TextTable]:
    """Return one table of search metrics for each protocol, with a column for the model and for each baseline.

    Metrics without baselines, such as those of `score`, give a single column. `left_out` has the keys of any metrics
    and baselines that should not be shown.
    """
    split, nouns = SPLIT_NAMES[metrics.get("split", "other")], nouns_of(metrics)
    titles = {
        "against_each_other": f"Search among the {split} {nouns.cases}",
        "against_training": f"Search of the training {nouns.cases} by the {split} {nouns.cases}",
        "against_gallery": f"Search of the run's gallery, as it is now, by the {split} {nouns.cases}",
    }
    tables: list[TextTable] = []
    for protocol, systems in metrics.get("protocols", {"against_each_other": {"model": metrics}}).items():
        # The model on a sample of the gallery stands beside the untrained backbone, which searched the same sample.
        order = sorted(systems, key=lambda name: not name.startswith("model"))
        systems = {name: systems[name] for name in order if name not in left_out}
        names = [name for name in METRIC_NAMES if name in systems["model"] and name not in left_out]
        rows = [
            [Cell(METRIC_NAMES[name]), *(metric_cell(scores, name) for scores in systems.values())] for name in names
        ]
        counts = f"{systems['model']['queries']:,} queries"
        if unscored := systems["model"]["queries_left_out"]:
            counts += f"; {unscored:,} more had no other {nouns.case} of their class to find"
        counts += f", in {metrics['folds']} folds" if "folds" in metrics else ""
        if rows:
            header = ["%", *_system_titles(systems, metrics)]
            notes = explained(systems.keys() & {"model_on_same_gallery"} if tables else [*names, *systems], metrics)
            tables.append(TextTable(f"{titles[protocol]} ({counts})", header, rows, notes))
    return tables


def leak_tables(metrics: dict[str, Any]) -> list[TextTable]:
    """Return a table of the main metrics with and without the leaked images, or no table if no image leaked."""
    if not (whole := metrics.get("with_leaks")):
        return []
    titles = METRIC_NAMES | {"dice": "Dice", "iou": "IoU", "mean_error": "Mean error, in the labels' unit"}
    rows = [
        [Cell(titles[name]), metric_cell(metrics, name), metric_cell(whole, name)]
        for name in (
            *shown_metrics(_PREDICTIONS_BESIDE_LEAKS, metrics),
            *kind_of(metrics).relevance_metrics,
            *_OTHERS_BESIDE_LEAKS,
        )
        if name in whole
    ]
    title = f"The effect of the {counted(metrics['leaked_queries'], 'leaked image')}"
    note = (
        "Report the metrics without the leaked images. The metrics with them serve only to compare with work that kept "
        "these images in."
    )
    reword = nouns_of(metrics).reword
    return [TextTable(reword(title), ["%", "Without them", "With them"], rows, [reword(note)])] if rows else []


def _system_titles(systems: dict[str, Any], metrics: dict[str, Any]) -> list[str]:
    whole, nouns = systems["model"].get("gallery"), nouns_of(metrics)
    allowed = f"own {nouns.group}" if metrics.get("has_groups", True) else "duplicates"
    titles = _SYSTEMS | {"own_group_allowed": f"Model, {allowed} allowed (inflated)"}
    return [
        titles[name]
        + (f", searching {scores['gallery']:,} of {whole:,} {nouns.cases}" if scores.get("gallery") != whole else "")
        for name, scores in systems.items()
    ]


def class_table(metrics: dict[str, Any]) -> TextTable:
    protocols = metrics["protocols"]
    columns = {METRIC_NAMES[name]: (metrics, name) for name in kind_of(metrics).relevance_metrics}
    columns |= {
        "R@1": (metrics, "recall_at_1"),
        "R@1 untrained": (protocols["against_each_other"].get("untrained"), "recall_at_1"),
        "R@4": (metrics, "recall_at_4"),
        "MAP@R": (metrics, "map_at_r"),
    }
    if "against_training" in protocols:
        columns[f"R@1 in the training {nouns_of(metrics).cases}"] = (
            protocols["against_training"]["model"],
            "recall_at_1",
        )
    columns = {title: column for title, column in columns.items() if column[0]}
    rows = [
        [Cell(class_name(metrics, label)), Cell(f"{scores['queries']:,}")]
        + [metric_cell(system["per_class"].get(label, {}), name) for system, name in columns.values()]
        for label, scores in metrics["per_class"].items()
    ]
    noun = kind_of(metrics).wording.noun
    notes = explained(["per_class"], metrics)
    return TextTable(f"The search for each {noun}, %", [noun.capitalize(), "Queries", *columns], rows, notes)


def subspace_table(metrics: dict[str, Any]) -> TextTable:
    names = [name for name in METRIC_NAMES if name in metrics["subspaces"][0]]
    rows = [
        [
            Cell(subspace["name"]),
            Cell(str(subspace["size"])),
            *(metric_cell(subspace, name) for name in ("weight", *names)),
        ]
        for subspace in metrics["subspaces"]
    ]
    header = ["Subspace", "Dimensions", "Share of the similarity, %", *(f"{METRIC_NAMES[name]}, %" for name in names)]
    return TextTable("The search with each subspace alone" if names else "The subspaces", header, rows)


def markdown_text(text: str) -> str:
    """Escape a text so that Markdown shows it literally, on one line."""
    return re.sub(r"([\\`*_\[\]<>|&$])", r"\\\1", " ".join(text.split()))


def markdown(table: TextTable) -> str:
    header, *rows = ([markdown_text(text) for text in row] for row in _texts(table))
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    body, notes = "".join(f"| {' | '.join(line)} |\n" for line in lines), markdown_text(" ".join(table.notes))
    return f"**{markdown_text(table.title)}**\n\n{body}" + f"\n{notes}\n" * bool(notes)


def latex(table: TextTable, warnings: Sequence[str] = ()) -> str:
    """Return the table as LaTeX, which needs the booktabs package.

    The warnings are placed inside the table environment, so that they stay with the table when it is pasted into a
    paper.
    """
    header, *rows = (" & ".join(map(_latex_text, row)) + r" \\" for row in _texts(table))
    columns = "l" + "r" * (len(table.header) - 1)
    opening = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex_text(table.title)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    notes = [
        rf"\par\smallskip{{\footnotesize\raggedright {_latex_text(text)}\par}}"
        for text in (" ".join(table.notes), *warnings)
        if text
    ]
    body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*opening, *body, *notes, r"\end{table}", ""])


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def _texts(table: TextTable) -> list[list[str]]:
    return [table.header, *([f"{c.value} ({c.detail})" if c.detail else c.value for c in row] for row in table.rows)]
