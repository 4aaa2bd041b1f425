"""How a model's metrics on other data differ from those on its run's own test split."""

from lookalike.console import note
from lookalike.data.labels.text import folded
from lookalike.metrics.intervals import Estimate, Metrics, as_gap, mean_of
from lookalike.metrics.trivial import kind_of
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json


def change_from_test(run: RunFolder, other: Metrics) -> Metrics:
    """Return how the metrics on other data differ from those on the run's test split or folds.

    Only stored metrics are used, because the user decides when the test split is scored. Without them, the result is
    empty.
    """
    test = read_json(run.metrics, "metrics") if run.metrics.exists() else {}
    if test.get("split") not in ("test", "folds"):
        if run.history.exists():
            note(
                "To compare these metrics with the run's own test split, first score that split with `lookalike "
                "evaluate RUN`."
            )
        return {}
    if "accuracy" in other and "accuracy" not in test["intervals"]:
        note(
            "The run's stored test metrics do not cover its predictions, so only the search is compared with "
            "them. To compare the predictions too, repeat `lookalike evaluate RUN` first."
        )
    change = _gaps(other, test, "accuracy", "kappa", "differential_coverage", "unfamiliar_share")
    change |= _gaps(other, test, "mean_error", "mean_signed_error", "interval_coverage")
    if shared := _estimates_of_shared_classes(
        other.get("answers_per_class", {}), test.get("answers_per_class", {}), "sensitivity"
    ):
        # Average over the classes that both data sets have, or a different mix of classes would look like a change.
        if name := kind_of(other).mean_sensitivity:
            change[name] = as_gap(*map(mean_of, zip(*shared.values(), strict=True)))
        if len(shared) == len(other["answers_per_class"]):
            change |= _gaps(other, test, "auroc")
    points = [metrics.get("operating_point", {}) for metrics in (other, test)]
    if points[0] and points[0]["threshold"] == points[1].get("threshold"):
        change["operating_point"] = _gaps(points[0], points[1], "sensitivity", "specificity")
    searches = [metrics["protocols"].get("against_training", {}).get("model", {}) for metrics in (other, test)]
    change |= _gaps(searches[0], searches[1], "recall_at_1", "ndcg_at_10")
    if recalls := _estimates_of_shared_classes(
        searches[0].get("per_class", {}), searches[1].get("per_class", {}), "recall_at_1"
    ):
        change["balanced_recall_at_1"] = as_gap(*map(mean_of, zip(*recalls.values(), strict=True)))
    if not change:
        return {}
    return {
        "change_from_test": change
        | {"split": test["split"], "sensitivity": {label: as_gap(*pair) for label, pair in shared.items()}}
    }


def _gaps(other: Metrics, test: Metrics, *names: str) -> Metrics:
    return {
        name: as_gap(_stored_estimate(other, name), _stored_estimate(test, name))
        for name in names
        if _both_have(other, test, name)
    }


def _estimates_of_shared_classes(other: Metrics, test: Metrics, name: str) -> dict[str, tuple[Estimate, Estimate]]:
    """Return the two estimates of the metric `name` for each class that both data sets have.

    `other` and `test` map class names to the metrics of that class.
    """
    by_spelling = {folded(label): of_class for label, of_class in test.items()}
    return {
        label: (_stored_estimate(of_class, name), _stored_estimate(by_spelling[folded(label)], name))
        for label, of_class in other.items()
        if _both_have(of_class, by_spelling.get(folded(label), {}), name)
    }


def _both_have(other: Metrics, test: Metrics, name: str) -> bool:
    return all(name in metrics.get("intervals", {}) for metrics in (other, test))


def _stored_estimate(metrics: Metrics, name: str) -> Estimate:
    return Estimate(metrics[name], *metrics["intervals"][name])
