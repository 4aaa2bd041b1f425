"""How the metrics on other data differ from those of the run's own test split."""

from lookalike.console import note
from lookalike.data.labels.text import folded
from lookalike.metrics.intervals import Estimate, Metrics, as_gap, mean_of
from lookalike.metrics.trivial import kind_of
from lookalike.storage.run_folder import RunFolder
from lookalike.storage.versions import read_json


def change_from_test(run: RunFolder, other: Metrics) -> Metrics:
    """From the run's stored metrics, since looking at its test split is the user's decision."""
    own = read_json(run.metrics, "metrics") if run.metrics.exists() else {}
    if own.get("split") not in ("test", "folds"):
        if run.history.exists():
            note("For the change from the run's own test split, score that first with `lookalike evaluate RUN`.")
        return {}
    if "accuracy" in other and "accuracy" not in own["intervals"]:
        note("The run's stored metrics lack its answers. For their change too, repeat `lookalike evaluate RUN` first.")
    change = _gaps(other, own, "accuracy", "kappa", "differential_coverage", "unfamiliar_share")
    if shared := _shared(other.get("answers_per_class", {}), own.get("answers_per_class", {}), "sensitivity"):
        # Of the classes that both have, or the change would be that of the classes.
        if name := kind_of(other).mean_sensitivity:
            change[name] = as_gap(*map(mean_of, zip(*shared.values(), strict=True)))
        if len(shared) == len(other["answers_per_class"]):
            change |= _gaps(other, own, "auroc")
    searches = [one["protocols"].get("against_training", {}).get("model", {}) for one in (other, own)]
    change |= _gaps(searches[0], searches[1], "recall_at_1", "ndcg_at_10")
    if recalls := _shared(searches[0].get("per_class", {}), searches[1].get("per_class", {}), "recall_at_1"):
        change["balanced_recall_at_1"] = as_gap(*map(mean_of, zip(*recalls.values(), strict=True)))
    if not change:
        return {}
    return {
        "change_from_test": change
        | {"split": own["split"], "sensitivity": {label: as_gap(*pair) for label, pair in shared.items()}}
    }


def _gaps(other: Metrics, own: Metrics, *names: str) -> Metrics:
    return {name: as_gap(_stored(other, name), _stored(own, name)) for name in names if _both_have(other, own, name)}


def _shared(other: Metrics, own: Metrics, name: str) -> dict[str, tuple[Estimate, Estimate]]:
    """`other` and `own` have the metrics of each class."""
    by_spelling = {folded(label): one for label, one in own.items()}
    return {
        label: (_stored(one, name), _stored(by_spelling[folded(label)], name))
        for label, one in other.items()
        if _both_have(one, by_spelling.get(folded(label), {}), name)
    }


def _both_have(other: Metrics, own: Metrics, name: str) -> bool:
    return all(name in one.get("intervals", {}) for one in (other, own))


def _stored(metrics: Metrics, name: str) -> Estimate:
    return Estimate(metrics[name], *metrics["intervals"][name])
