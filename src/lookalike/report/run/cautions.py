"""What must be said wherever a run's metrics are shown."""

from lookalike.errors import Message, without_names
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.report.tables import NO_GROUPS, SPLIT_NAMES, SYNTHETIC, kind_of


def warnings_of(evaluation: Evaluation, with_names: bool = False) -> list[str]:
    warnings = [*map(Message, _of_the_metrics(evaluation)), *evaluation.warnings]
    return list(dict.fromkeys(warnings if with_names else map(without_names, warnings)))


def _of_the_metrics(evaluation: Evaluation) -> list[str]:
    metrics, protocols, found = evaluation.metrics, evaluation.metrics["protocols"], []
    if evaluation.config.data.synthetic and metrics["split"] != OTHER:
        found.append(SYNTHETIC)
    if metrics.get("leaked_queries") and metrics["split"] != OTHER:
        clean = protocols.get("without_leaks", {}).get("model")
        found.append(
            f"The split leaks. {metrics['leaked_queries']:,} of the {SPLIT_NAMES[metrics['split']]} images share a "
            "group or a duplicate with images that made the model, which flatters every figure. "
            + (
                f"Without them R@1 is {clean['recall_at_1']:.0%}, and balanced {clean['balanced_recall_at_1']:.0%}."
                if clean
                else "Too few others are left to be scored alone."
            )
        )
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
    is_trained = evaluation.encoder.network.description.method != "untrained"
    name, title = (
        ("balanced_recall_at_1", "balanced R@1") if kind_of(metrics) == "classes" else ("ndcg_at_10", "nDCG@10")
    )
    if untrained and is_trained and metrics["intervals"][name][1] < untrained[name]:
        found.append(f"The untrained backbone's {title} lies above this model's whole interval.")
    if "recall_at_1" in metrics and not metrics["has_groups"]:
        found.append(NO_GROUPS)
    return found
