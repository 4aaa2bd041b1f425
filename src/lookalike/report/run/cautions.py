"""What must be said wherever a run's metrics are shown."""

from lookalike.data.checks.leaks import leak_warning
from lookalike.errors import without_names
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.metrics.trivial import METRIC_TITLES, kind_of, trivial_results
from lookalike.report.tables import NO_GROUPS, SYNTHETIC


def alarms_of(evaluation: Evaluation) -> list[str]:
    """What comes before any figure: results that are no better than a trivial baseline, and leaked images."""
    metrics, alarms = evaluation.metrics, trivial_results(evaluation.metrics)
    if whole := evaluation.with_leaks:
        leaked = metrics["leaked_queries"]
        alarms.append(leak_warning(leaked, len(whole.rows) - leaked, metrics["split"]))
    return alarms


def warnings_of(evaluation: Evaluation) -> list[str]:
    """The other warnings, without names."""
    return list(dict.fromkeys([*_of_the_metrics(evaluation), *map(without_names, evaluation.warnings)]))


def _of_the_metrics(evaluation: Evaluation) -> list[str]:
    metrics, protocols, found = evaluation.metrics, evaluation.metrics["protocols"], []
    if evaluation.config.data.synthetic and metrics["split"] != OTHER:
        found.append(SYNTHETIC)
    if metrics["split"] == "folds":
        found.append(
            f"The labels were too few for a split. Each image was scored by one of {metrics['folds']} models that had "
            "not learned it. The final model, which the pictures show, has learned them all."
        )
    if metrics["split"] == "val" and evaluation.history:
        found.append(
            "The validation images chose this model, so these metrics are a little optimistic. "
            "Report those of the test split."
        )
    untrained = protocols["against_each_other"].get("untrained")
    is_trained = evaluation.encoder.description.method != "untrained"
    name = kind_of(metrics).search_metric
    if untrained and is_trained and metrics["intervals"][name][1] < untrained[name]:
        found.append(f"The untrained backbone's {METRIC_TITLES[name]} lies above this model's whole interval.")
    if "recall_at_1" in metrics and not metrics["has_groups"]:
        found.append(NO_GROUPS)
    return found
