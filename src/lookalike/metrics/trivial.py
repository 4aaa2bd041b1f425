"""Whether a result is better than its trivial baseline, such as always answering the commonest class.

A result counts as better only if its whole 95% interval lies above the baseline. Each check returns sentences.
"""

from collections.abc import Mapping
from typing import Any

Metrics = dict[str, Any]  # Not imported from `intervals`, which would load NumPy for `--help`.

MASK_RULES = {
    "all_foreground": "marking the whole image",
    "ellipse": "a centred ellipse",
    "otsu": "Otsu's threshold",
    "empty": "empty masks",
}
COMMONEST = "always answering the commonest class"
_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "auroc": "AUROC",
    "kappa": "quadratic kappa",
    "recall_at_1": "R@1",
    "balanced_recall_at_1": "balanced R@1",
    "ndcg_at_10": "nDCG@10",
    "dice": "mean Dice",
}
_ROUNDING = 1e-9


def trivial_results(metrics: Metrics) -> list[str]:
    """For the metrics of `evaluate` or `score`."""
    return [*(useless_predictions(metrics) or _weak_predictions(metrics)), *_trivial_search(metrics)]


def useless_predictions(metrics: Metrics) -> list[str]:
    """If there is such a sentence, a low calibration error is no merit, since a constant answer can have one too."""
    if metrics.get("label_kind") == "findings":
        return shortfall("The predictions are", "guessing", metrics, "auroc", 0.5)
    classes = _scored_classes(metrics)
    if len(classes) < 2:
        return []
    found = shortfall("The predictions are", COMMONEST, metrics, "kappa", 0)
    if "kappa" not in metrics:
        found = shortfall("The predictions are", COMMONEST, metrics, "balanced_accuracy", 1 / len(classes))
    for label, own in classes.items():
        if own.get("sensitivity") == 1 and own.get("specificity") == 0:
            name = metrics.get("class_names", {}).get(label, label)
            opening = found[0] if found else f"The predictions are no better than {COMMONEST}."
            return [f"{opening} The model calls every image {name}."]
    return found


def _weak_predictions(metrics: Metrics) -> list[str]:
    """The model has learned something, but one of the figures in the report's opening is that of a constant answer."""
    if metrics.get("label_kind") == "findings":
        rule = "always giving each finding's commonest answer"
        return shortfall("At a threshold of 50%, the predictions are", rule, metrics, "balanced_accuracy", 0.5)
    sizes = [own["images"] for own in _scored_classes(metrics).values()]
    if len(sizes) < 2:
        return []
    exact = shortfall(
        "At the exact grade, the predictions are", COMMONEST, metrics, "balanced_accuracy", 1 / len(sizes)
    )
    return exact or _below("By plain accuracy, the predictions are", metrics, "accuracy", max(sizes) / sum(sizes))


def _scored_classes(metrics: Metrics) -> Metrics:
    return {label: own for label, own in metrics.get("answers_per_class", {}).items() if own.get("images")}


def main_protocol(metrics: Metrics) -> str:
    """The search that a report opens with. Other data search the run's cases, and the run's own search each other."""
    offered = ("against_gallery", "against_training") if metrics.get("split") == "other" else ()
    return next((name for name in offered if name in metrics.get("protocols", {})), "against_each_other")


def _trivial_search(metrics: Metrics) -> list[str]:
    systems = metrics["protocols"][main_protocol(metrics)] if "protocols" in metrics else {"model": metrics}
    model = systems["model"]
    if "chance_ndcg_at_10" in model:
        return shortfall("The search is", "a random ranking", model, "ndcg_at_10", model["chance_ndcg_at_10"])
    sizes = [own["queries"] for own in model.get("per_class", {}).values()]
    if len(sizes) < 2:
        return []
    commonest = systems.get("commonest_class", {}).get("recall_at_1", max(sizes) / sum(sizes))
    useless = shortfall("The search is", f"chance or {COMMONEST}", model, "balanced_recall_at_1", 1 / len(sizes))
    return useless or _below("By plain R@1, the search is", model, "recall_at_1", commonest)


def trivial_masks(metrics: Metrics, rules: Mapping[str, Metrics], subject: str = "The masks are") -> list[str]:
    """`rules` has the metrics of each simple rule. The sentence names the best rule."""
    if "dice" not in metrics:
        return []
    best = max(rules, key=lambda name: rules[name]["dice"])
    return shortfall(subject, MASK_RULES[best], metrics, "dice", rules[best]["dice"])


def shortfall(subject: str, rule: str, metrics: Metrics, name: str, baseline: float) -> list[str]:
    """One sentence, unless the metric is absent or its whole interval lies above the baseline."""
    if name not in metrics.get("intervals", {}) or metrics["intervals"][name][0] > baseline + _ROUNDING:
        return []
    noise = ", which is within noise" if metrics[name] > baseline + _ROUNDING else ""
    return [
        f"{subject} no better than {rule}: the {_TITLES[name]} is {metrics[name]:z.1%} against {baseline:.1%}{noise}."
    ]


def _below(subject: str, metrics: Metrics, name: str, baseline: float) -> list[str]:
    """For an unbalanced metric whose balanced form beats the baseline, so that a lead within noise needs no alarm."""
    if metrics[name] > baseline + _ROUNDING:
        return []
    balanced = " With every class counted equally, the model does beat that baseline."
    return [sentence + balanced for sentence in shortfall(subject, COMMONEST, metrics, name, baseline)]
