"""Metrics as tables of text, for the terminal and the page alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lookalike.metrics.trivial import kind_of
from lookalike.report.terms import TERMS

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
    "No groups were given or found. If a patient or lesion has several different images, they find each other, and all "
    "metrics are too high."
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
    """Sentences that stand under it."""


def percent(value: float) -> str:
    return f"{100 * value:.1f}"


def signed(points: float) -> str:
    return f"{100 * points:+.1f}".replace("-", "−")


def explained(names: Iterable[str], metrics: dict[str, Any]) -> list[str]:
    """A sentence on each of these names, in the words that suit the kind of label of the `metrics`."""
    terms = TERMS | {name: text.format(usual=TERMS.get(name)) for name, text in kind_of(metrics).wording.terms.items()}
    return [terms[name] for name in names if name in terms]


def class_name(metrics: dict[str, Any], label: str) -> str:
    return metrics.get("class_names", {}).get(label, label)


def metric_cell(metrics: dict[str, Any], name: str) -> Cell:
    if name not in metrics:
        return Cell("–")
    interval = metrics.get("intervals", {}).get(name)
    form = "{:.2f}".format if name == "mean_error" else percent
    return Cell(form(metrics[name]), "–".join(map(form, interval or ())))


def protocol_tables(metrics: dict[str, Any]) -> list[TextTable]:
    """One for each protocol. Metrics with no baselines, as `score` gives them, make a single column."""
    split = SPLIT_NAMES[metrics.get("split", "other")].capitalize()
    titles = {
        "against_each_other": f"{split} images against each other",
        "against_training": f"{split} images against the training gallery",
        "against_gallery": f"{split} images against the run's gallery as it is now",
    }
    tables: list[TextTable] = []
    for protocol, systems in metrics.get("protocols", {"against_each_other": {"model": metrics}}).items():
        names = [name for name in METRIC_NAMES if name in systems["model"]]
        rows = [[Cell(METRIC_NAMES[name]), *(metric_cell(own, name) for own in systems.values())] for name in names]
        counts = f"{systems['model']['queries']:,} queries"
        if left_out := systems["model"]["queries_left_out"]:
            counts += f"; {left_out:,} more had no classmate to find"
        counts += f", in {metrics['folds']} folds" if "folds" in metrics else ""
        if rows:
            header = ["%", *_system_titles(systems, metrics.get("has_groups", True))]
            notes = [] if tables else explained([*names, *systems], metrics)
            tables.append(TextTable(f"{titles[protocol]} ({counts})", header, rows, notes))
    return tables


def leak_tables(metrics: dict[str, Any]) -> list[TextTable]:
    """The main metrics without the leaked images and with them. There is no table if none leaked."""
    if not (whole := metrics.get("with_leaks")):
        return []
    titles = METRIC_NAMES | {"dice": "Dice", "iou": "IoU"}
    rows = [
        [Cell(titles[name]), metric_cell(metrics, name), metric_cell(whole, name)]
        for name in (*_PREDICTIONS_BESIDE_LEAKS, *kind_of(metrics).relevance_metrics, *_OTHERS_BESIDE_LEAKS)
        if name in whole
    ]
    title = f"The effect of the {metrics['leaked_queries']:,} leaked images"
    note = "Quote the metrics without them. The others serve only to compare with work that kept these images in."
    return [TextTable(title, ["%", "Without them", "With them"], rows, [note])] if rows else []


def _system_titles(systems: dict[str, Any], has_groups: bool) -> list[str]:
    whole = systems["model"].get("gallery")
    titles = _SYSTEMS | ({} if has_groups else {"own_group_allowed": "Model, duplicates allowed (inflated)"})
    return [
        titles[name] + (f", in {own['gallery']:,} of its {whole:,} images" if own.get("gallery") != whole else "")
        for name, own in systems.items()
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
    columns = {title: own for title, own in columns.items() if own[0]}
    rows = [
        [Cell(class_name(metrics, label)), Cell(f"{own['queries']:,}")]
        + [metric_cell(system["per_class"].get(label, {}), name) for system, name in columns.values()]
        for label, own in metrics["per_class"].items()
    ]
    noun = kind_of(metrics).wording.noun
    notes = explained(["per_class"], metrics)
    return TextTable(f"The search for each {noun}, %", [noun.capitalize(), "Queries", *columns], rows, notes)


def subspace_table(metrics: dict[str, Any]) -> TextTable:
    names = [name for name in METRIC_NAMES if name in metrics["subspaces"][0]]
    rows = [
        [Cell(own["name"]), Cell(str(own["size"])), *(metric_cell(own, name) for name in ("weight", *names))]
        for own in metrics["subspaces"]
    ]
    header = ["Subspace", "Dimensions", "Weight, %", *(METRIC_NAMES[name] for name in names)]
    return TextTable("Each subspace alone", header, rows)
