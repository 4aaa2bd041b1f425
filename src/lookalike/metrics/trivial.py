"""Whether a result is better than its trivial baseline, such as always answering the commonest class.

A result counts as better only if its whole 95% interval lies above the baseline. Each check returns sentences.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lookalike.data.labels import LabelKind
    from lookalike.data.labels.reporting import Baseline

Metrics = dict[str, Any]  # Not imported from `intervals`, which would load NumPy for `--help`.

MASK_RULES = {
    "all_foreground": "marking the whole image",
    "ellipse": "a centred ellipse",
    "otsu": "Otsu's threshold",
    "empty": "empty masks",
}
COMMONEST = "always answering the commonest class"
METRIC_TITLES = {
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


def kind_of(metrics: Metrics) -> "type[LabelKind]":
    """The kind of label that these metrics are of. Metrics hold only its name, so this is the class."""
    # Imported late, since `--help` must not load NumPy.
    from lookalike.data.labels import KINDS, Classes

    return KINDS[metrics.get("label_kind", Classes.name)]


def trivial_results(metrics: Metrics) -> list[str]:
    """For the metrics of `evaluate` or `score`."""
    return [*(useless_predictions(metrics) or _weak_predictions(metrics)), *_trivial_search(metrics)]


def useless_predictions(metrics: Metrics) -> list[str]:
    """If there is such a sentence, a low calibration error is no merit, since a constant answer can have one too."""
    if not (baselines := _baselines(metrics)):
        return []
    found = _missed(baselines[0], metrics)
    if (label := kind_of(metrics).constant_prediction(_scored_classes(metrics))) is None:
        return found
    opening = found[0] if found else f"The predictions are no better than {COMMONEST}."
    return [f"{opening} The model calls every image {metrics.get('class_names', {}).get(label, label)}."]


def _weak_predictions(metrics: Metrics) -> list[str]:
    """The model has learned something, but one of the figures in the report's opening is that of a constant answer."""
    return next(filter(None, (_missed(baseline, metrics) for baseline in _baselines(metrics)[1:])), [])


def _baselines(metrics: Metrics) -> "list[Baseline]":
    return kind_of(metrics).baselines([own["images"] for own in _scored_classes(metrics).values()])


def _missed(baseline: "Baseline", metrics: Metrics) -> list[str]:
    if baseline.is_unbalanced:
        return _below(baseline.subject, metrics, baseline.metric, baseline.value)
    return shortfall(baseline.subject, baseline.rule or COMMONEST, metrics, baseline.metric, baseline.value)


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
    figures = f"the {METRIC_TITLES[name]} is {metrics[name]:z.1%} against {baseline:.1%}"
    if metrics[name] > baseline + _ROUNDING:
        return [f"{subject} not shown to be better than {rule}: {figures}, but that lead may be chance."]
    return [f"{subject} no better than {rule}: {figures}."]


def _below(subject: str, metrics: Metrics, name: str, baseline: float) -> list[str]:
    """For an unbalanced metric whose balanced form beats the baseline, so that a lead within noise needs no alarm."""
    if metrics[name] > baseline + _ROUNDING:
        return []
    balanced = " With every class counted equally, the model does beat that baseline."
    return [sentence + balanced for sentence in shortfall(subject, COMMONEST, metrics, name, baseline)]
