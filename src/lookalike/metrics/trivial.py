"""Warnings for results that are no better than a trivial baseline, such as always predicting the commonest class.

A result counts as better only if its whole 95% interval lies above the baseline. Each check returns a list of warnings,
which is empty if the result passes.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lookalike.data.nouns import nouns_of

if TYPE_CHECKING:
    from lookalike.data.labels import LabelKind
    from lookalike.data.labels.reporting import Baseline

Metrics = dict[str, Any]  # Not imported from `intervals`, which would load NumPy for `--help`.

_MASK_RULES = {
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
    "mean_error": "mean error",
    "error_reduction": "reduction of the mean error",
    "nmi": "NMI",
    "recall_at_1": "R@1",
    "balanced_recall_at_1": "balanced R@1",
    "ndcg_at_10": "nDCG@10",
    "dice": "mean Dice",
}
_ROUNDING = 1e-9


def kind_of(metrics: Metrics) -> "type[LabelKind]":
    """Return the kind of label that these metrics were computed for, as a class, since metrics store only its name."""
    # Imported late, since `--help` must not load NumPy.
    from lookalike.data.labels import KINDS, Classes

    return KINDS[metrics.get("label_kind", Classes.name)]


def trivial_results(metrics: Metrics) -> list[str]:
    """Return a warning each for the predictions and the search in these metrics, if they do not beat their baseline."""
    return [*(useless_predictions(metrics) or _weak_predictions(metrics)), *_trivial_search(metrics)]


def useless_predictions(metrics: Metrics) -> list[str]:
    """Return a warning if the predictions fail to beat their main baseline, or are the same for every image.

    In that case a low calibration error is no merit, because a constant prediction can be well calibrated too.
    """
    if not (baselines := _baselines(metrics)):
        return []
    warnings = _warnings_against(baselines[0], metrics)
    if (label := kind_of(metrics).constant_prediction(_scored_classes(metrics))) is None:
        return warnings
    opening = warnings[0] if warnings else f"The predictions are no better than {COMMONEST}."
    name = metrics.get("class_names", {}).get(label, label)
    return [f"{opening} The model calls every {nouns_of(metrics).case} {name}."]


def _weak_predictions(metrics: Metrics) -> list[str]:
    """Return a warning if the predictions beat their main baseline, but fail on another metric that the report opens
    with.
    """
    return next(filter(None, (_warnings_against(baseline, metrics) for baseline in _baselines(metrics)[1:])), [])


def _baselines(metrics: Metrics) -> "list[Baseline]":
    return kind_of(metrics).baselines([of_class["images"] for of_class in _scored_classes(metrics).values()])


def _warnings_against(baseline: "Baseline", metrics: Metrics) -> list[str]:
    if baseline.is_unbalanced:
        return _below(baseline.subject, metrics, baseline.metric, baseline.value)
    return shortfall(baseline.subject, baseline.rule or COMMONEST, metrics, baseline.metric, baseline.value)


def _scored_classes(metrics: Metrics) -> Metrics:
    return {
        label: of_class for label, of_class in metrics.get("answers_per_class", {}).items() if of_class.get("images")
    }


def main_protocol(metrics: Metrics) -> str:
    """Return the name of the search protocol whose metrics open the report.

    Queries from other data search the run's gallery or training images. Queries from the run's own split search each
    other.
    """
    offered = ("against_gallery", "against_training") if metrics.get("split") == "other" else ()
    return next((name for name in offered if name in metrics.get("protocols", {})), "against_each_other")


def _trivial_search(metrics: Metrics) -> list[str]:
    systems = metrics["protocols"][main_protocol(metrics)] if "protocols" in metrics else {"model": metrics}
    model, commonest = systems["model"], systems.get("commonest_class", {}).get("recall_at_1")
    sizes = [of_class["queries"] for of_class in model.get("per_class", {}).values()]
    if "chance_ndcg_at_10" in model:
        useless = shortfall("The search is", "a random ranking", model, "ndcg_at_10", model["chance_ndcg_at_10"])
        merit = "By its main measure, nDCG@10, the search does beat a random ranking."
    elif len(sizes) > 1:
        useless = shortfall("The search is", f"chance or {COMMONEST}", model, "balanced_recall_at_1", 1 / len(sizes))
        merit = "With every class counted equally, the search does beat that rule."
        commonest = max(sizes) / sum(sizes) if commonest is None else commonest
    else:
        return []
    if useless or commonest is None or model["recall_at_1"] > commonest + _ROUNDING:
        return useless
    nouns, verdict = nouns_of(metrics), "worse" if model["recall_at_1"] < commonest - _ROUNDING else "no better"
    named = ""
    if main_protocol(metrics) == "against_each_other" and (per_class := model.get("per_class")):
        label = max(per_class, key=lambda label: per_class[label]["queries"])
        named = f" ({metrics.get('class_names', {}).get(label, label)})"
    return [
        f"The search does {verdict} than a trivial rule. For {model['recall_at_1']:.1%} of the "
        f"{nouns.cases} that were looked up, the most similar {nouns.case} shares their label (R@1). The rule of "
        f"always returning {nouns.a_case} with the commonest label{named} would give {commonest:.1%}, although it is "
        "wrong for every other label. This difference was not tested for significance, and other metrics that favour "
        f"common labels may show the same. {merit}"
    ]


def trivial_masks(metrics: Metrics, rules: Mapping[str, Metrics], subject: str = "The masks are") -> list[str]:
    """Return a warning if the masks' mean Dice fails to beat the best simple rule. `rules` has each rule's metrics."""
    if "dice" not in metrics:
        return []
    best = max(rules, key=lambda name: rules[name]["dice"])
    return shortfall(subject, _MASK_RULES[best], metrics, "dice", rules[best]["dice"])


def shortfall(subject: str, rule: str, metrics: Metrics, name: str, baseline: float) -> list[str]:
    """Return a warning unless the whole interval of the metric `name` lies above `baseline`, or the metric is absent.

    `subject` opens the sentence, as in "The search is", and `rule` describes the baseline.
    """
    if name not in metrics.get("intervals", {}) or metrics["intervals"][name][0] > baseline + _ROUNDING:
        return []
    comparison = f"the {METRIC_TITLES[name]} is {metrics[name]:z.1%} against {baseline:.1%}"
    if metrics[name] > baseline + _ROUNDING:
        return [f"{subject} not shown to be better than {rule}: {comparison}, but that lead may be due to chance."]
    return [f"{subject} no better than {rule}: {comparison}."]


def _below(subject: str, metrics: Metrics, name: str, baseline: float) -> list[str]:
    """Return a warning if a plain metric, such as accuracy, is at or below that of predicting the commonest class.

    This is called only when the balanced form of the metric beats its baseline, so a lead within noise is accepted.
    """
    if metrics[name] > baseline + _ROUNDING:
        return []
    balanced = " With every class counted equally, the model does beat that baseline."
    return [sentence + balanced for sentence in shortfall(subject, COMMONEST, metrics, name, baseline)]
