"""Which plots a report has."""

from matplotlib.figure import Figure

from lookalike.evaluation.attending import Attended
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.metrics.answers import NO_ANSWER
from lookalike.report.run import answer_plots, embedding_plots, overview, training_plots
from lookalike.report.run.channel_plot import channel_plot
from lookalike.report.run.examples import LabelOf, attention_plot, choose_queries, neighbours_plot, random_queries

PLOT_NAMES = (
    *("mistakes", "roc", "reliability", "answered", "confusion", "tsne", "spectrum", "map", "clusters"),
    *("neighbours", "successes", "failures", "attention", "channels", "training", "subspaces"),
)


def report_plots(evaluation: Evaluation, attended: list[list[Attended]], label_of: LabelOf) -> dict[str, Figure]:
    plots, retrieval, is_own = {}, evaluation.retrieval, evaluation.metrics["split"] != OTHER
    left_out = evaluation.dataset.kind.plots_left_out
    if answers := evaluation.answers:
        names = [*(label_of(label, 22) for label in answers.names), "no answer"]
        said = (answers.predicted == NO_ANSWER) * len(names) + answers.predicted
        if "mistakes" not in left_out:
            plots["mistakes"] = embedding_plots.confusion_matrix(answers.labels, said, names, "The model's answer")
        if known := answers[answers.is_known]:
            plots |= {"roc": answer_plots.roc_curves(known, label_of)} if known.rankings else {}
            plots["reliability"] = answer_plots.reliability_diagram(known)
            if "answered" not in left_out:
                plots["answered"] = answer_plots.accuracy_by_share_answered(known)
    if evaluation.history and is_own:
        fell_back = evaluation.encoder.description.method == "untrained"
        plots["training"] = training_plots.training_curves(evaluation.history, marks_kept=not fell_back)
        if len(evaluation.encoder.network.trainable.sizes) > 1:
            plots["subspaces"] = training_plots.subspace_sizes(evaluation.history)
    if attended:
        plots["attention"] = attention_plot(evaluation, attended, label_of)
        if channels := channel_plot(evaluation):
            plots["channels"] = channels
    if is_own and not (evaluation.history and retrieval):
        clusters = overview.clusters_of(evaluation)
        plots["map"] = overview.picture_map(evaluation, clusters)
        plots["clusters"] = overview.cluster_sheets(evaluation, clusters)
    if retrieval is None:
        return plots | {"neighbours": neighbours_plot(evaluation, random_queries(evaluation), label_of)}
    truths, nearest = evaluation.queries.model.labels[retrieval.scored], retrieval.answers[retrieval.scored]
    names = [label_of(label, 22) for label in evaluation.class_names]
    if "confusion" not in left_out:
        plots["confusion"] = embedding_plots.confusion_matrix(truths, nearest, names, "Class of the nearest image")
    if "spectral_decay" in evaluation.metrics:
        plots |= {
            "tsne": embedding_plots.tsne_map(evaluation, names),
            "spectrum": embedding_plots.singular_values(evaluation),
        }
    for name, right in (("successes", True), ("failures", False)):
        if len(queries := choose_queries(evaluation, retrieval, right)):
            plots[name] = neighbours_plot(evaluation, queries, label_of)
    return plots
