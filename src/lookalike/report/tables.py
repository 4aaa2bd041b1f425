"""Metrics as tables of text, for the terminal, web pages, Markdown and LaTeX."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lookalike.errors import counted
from lookalike.metrics.trivial import kind_of

# The definitions of the metrics, which are printed under the tables. A kind of label may replace some of them.
TERMS = {
    "accuracy": "Accuracy: how often the likeliest class is the true one.",
    "balanced_accuracy": "Balanced accuracy: the mean of each class's sensitivity, so that a rare class counts as much "
    "as a common one.",
    "auroc": "Macro AUROC: how often an image of a class gets a higher probability for that class than an image of "
    "another class does, averaged over the classes. Chance is 50.",
    "calibration_error": "Calibration error: the average gap between the probability of the predicted class and "
    "how often such predictions are right.",
    "differential_coverage": "Differential: the classes that cannot be ruled out. It is meant to include the true "
    "class for 90% of the images of each class.",
    "unfamiliar_share": "Unfamiliar: the share of images that are unlike the training images. About 1% of ordinary "
    "images are flagged too. Such an image gets no prediction, which counts as wrong and as negative for every "
    "class, and rules no class out.",
    "sensitivity": "Sensitivity: the share of a class's images that were predicted as that class.",
    "specificity": "Specificity: the share of all other images that were not predicted as that class.",
    "positive_predictive_value": "PPV: the share of the images predicted as a class that truly have that class.",
    "negative_predictive_value": "NPV: the share of the images not predicted as a class that truly lack that "
    "class. PPV and NPV hold only where the classes are as common as in these data.",
    "class_auroc": "AUROC: how often an image of the class gets a higher probability for that class than an image "
    "of another class does.",
    "coverage": "In the differential: the share of a class's images for which that class was not ruled out.",
    "kappa": "Quadratic kappa: how well the expected grade, rounded, agrees with the true one. A miss by two grades "
    "counts four times as much as a miss by one grade. Chance is 0.",
    "mean_error": "Mean error: by how many grades the prediction is off, on average.",
    "ndcg_at_10": "nDCG@10: how relevant the ten nearest cases are to the query, compared with the ten most "
    "relevant cases available. Nearer cases count more.",
    "recall_at_1": "R@1, R@2, R@4, R@10: how often an image of the query's class is among the nearest 1, 2, 4 or 10.",
    "balanced_recall_at_1": "Balanced R@1: the mean of each class's R@1.",
    "map_at_r": "MAP@R: how completely the images of the query's class fill the top of the ranking.",
    "paper_map": "Papers' mAP: the variant of MAP@R that the papers report. It counts the query as a member of its "
    "class, so it cannot quite reach 100.",
    "same_group_recall_at_1": "Own group first: how often another picture of the same patient or lesion is the "
    "nearest image, among queries that have such a picture. It shows whether neighbours look alike.",
    "nmi": "NMI, F1: how well clusters of similar images, found without the labels, agree with the classes.",
    "untrained": "Untrained backbone: the network that training started from.",
    "own_group_allowed": "The inflated column lets a query find images of the same patient or lesion, or its "
    "duplicates. It is shown only because papers often report it.",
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
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auroc": "Macro AUROC",
    "kappa": "Quadratic kappa",
    "mean_error": "Mean error",
    "calibration_error": "Calibration error",
    "differential_coverage": "True class in the differential",
    "unfamiliar_share": "Unfamiliar",
}
SYNTHETIC = "These images are synthetic. The metrics show that the software works, and say nothing about real data."
NO_GROUPS = (
    "No groups were given or found. If a patient or lesion has several different images, those images retrieve each "
    "other, which makes all metrics too high."
)
SPLIT_NAMES = {"test": "test", "val": "validation", "other": "given", "all": "all", "folds": "held-out"}
_PREDICTIONS_BESIDE_LEAKS = ("accuracy", "balanced_accuracy", "auroc", "kappa")
_OTHERS_BESIDE_LEAKS = ("recall_at_1", "balanced_recall_at_1", "map_at_r", "dice", "iou")
_SYSTEMS = {
    "model": "Model",
    "untrained": "Untrained backbone",
    "commonest_class": "Always the commonest class",
    "model_on_same_gallery": "Model",
    "own_group_allowed": "Model, own group allowed (inflated)",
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


def signed(points: float) -> str:
    return f"{100 * points:+.1f}".replace("-", "−")


def explained(names: Iterable[str], metrics: dict[str, Any]) -> list[str]:
    """Return the definition of each named metric, worded for the kind of label that `metrics` was computed on."""
    terms = TERMS | {name: text.format(usual=TERMS.get(name)) for name, text in kind_of(metrics).wording.terms.items()}
    return [terms[name] for name in names if name in terms]


def class_name(metrics: dict[str, Any], label: str) -> str:
    return metrics.get("class_names", {}).get(label, label)


def metric_cell(metrics: dict[str, Any], name: str) -> Cell:
    """Return a table cell with a metric's value and its interval, or a dash if the metric is missing."""
    if name not in metrics:
        return Cell("–")
    interval = metrics.get("intervals", {}).get(name)
    form = "{:.2f}".format if name == "mean_error" else percent
    return Cell(form(metrics[name]), "–".join(map(form, interval or ())))


def protocol_tables(metrics: dict[str, Any]) -> list[TextTable]:
    """Return one table of search metrics for each protocol, with a column for the model and for each baseline.

    Metrics without baselines, such as those of `score`, give a single column.
    """
    split = SPLIT_NAMES[metrics.get("split", "other")].capitalize()
    titles = {
        "against_each_other": f"{split} images against each other",
        "against_training": f"{split} images against the training gallery",
        "against_gallery": f"{split} images against the run's gallery as it is now",
    }
    tables: list[TextTable] = []
    for protocol, systems in metrics.get("protocols", {"against_each_other": {"model": metrics}}).items():
        names = [name for name in METRIC_NAMES if name in systems["model"]]
        rows = [
            [Cell(METRIC_NAMES[name]), *(metric_cell(scores, name) for scores in systems.values())] for name in names
        ]
        counts = f"{systems['model']['queries']:,} queries"
        if left_out := systems["model"]["queries_left_out"]:
            counts += f"; {left_out:,} more had no other image of their class to find"
        counts += f", in {metrics['folds']} folds" if "folds" in metrics else ""
        if rows:
            header = ["%", *_system_titles(systems, metrics.get("has_groups", True))]
            notes = [] if tables else explained([*names, *systems], metrics)
            tables.append(TextTable(f"{titles[protocol]} ({counts})", header, rows, notes))
    return tables


def leak_tables(metrics: dict[str, Any]) -> list[TextTable]:
    """Return a table of the main metrics with and without the leaked images, or no table if no image leaked."""
    if not (whole := metrics.get("with_leaks")):
        return []
    titles = METRIC_NAMES | {"dice": "Dice", "iou": "IoU"}
    rows = [
        [Cell(titles[name]), metric_cell(metrics, name), metric_cell(whole, name)]
        for name in (*_PREDICTIONS_BESIDE_LEAKS, *kind_of(metrics).relevance_metrics, *_OTHERS_BESIDE_LEAKS)
        if name in whole
    ]
    title = f"The effect of the {counted(metrics['leaked_queries'], 'leaked image')}"
    note = (
        "Report the metrics without the leaked images. The metrics with them serve only to compare with work that kept "
        "these images in."
    )
    return [TextTable(title, ["%", "Without them", "With them"], rows, [note])] if rows else []


def _system_titles(systems: dict[str, Any], has_groups: bool) -> list[str]:
    whole = systems["model"].get("gallery")
    titles = _SYSTEMS | ({} if has_groups else {"own_group_allowed": "Model, duplicates allowed (inflated)"})
    return [
        titles[name] + (f", in {scores['gallery']:,} of its {whole:,} images" if scores.get("gallery") != whole else "")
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
        columns["R@1 against the training gallery"] = protocols["against_training"]["model"], "recall_at_1"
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
    header = ["Subspace", "Dimensions", "Weight, %", *(METRIC_NAMES[name] for name in names)]
    return TextTable("Each subspace alone", header, rows)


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
