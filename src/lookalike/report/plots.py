"""The plots of a run's report."""

from itertools import zip_longest

import numpy as np
from matplotlib.figure import Figure

from lookalike.data.nouns import nouns_of
from lookalike.evaluation.examples import ClassExample
from lookalike.evaluation.protocols import Attended
from lookalike.evaluation.run_evaluation import OTHER, Evaluation
from lookalike.metrics.embedding import MOST_LAYOUT_POINTS, plane_layout, spectrum
from lookalike.metrics.numbers import NumberAnswers
from lookalike.metrics.predictions import NO_ANSWER, Answers
from lookalike.report import examples
from lookalike.report.curves import CURVE_NAMES, WIDTH, curve_plots, figure_of, unit_axes
from lookalike.report.drawing import COLOURS, QUIET, PlotLabels
from lookalike.report.examples import (
    LabelOf,
    attention_plot,
    channel_plot,
    choose_queries,
    neighbours_plot,
    random_queries,
)
from lookalike.report.tables import METRIC_NAMES
from lookalike.storage.manifest import Round
from lookalike.training.loop import best_round
from lookalike.training.trainer import deciding, validation_score

# The accuracy curve starts at this many images, since the accuracy of fewer is mostly noise.
_FEWEST_PREDICTIONS = 10

_MOST_CLASSES_IN_MATRIX = 24
_MARKERS = "o^s"
_KEPT = "Checkpoint kept"

_ATTENTION_PLOTS = {
    f"attention-{number}" if first else "attention": first
    for number, first in enumerate(range(0, examples.MOST_SUBSPACES, examples.SUBSPACES_IN_A_PLOT), 1)
}
"""The first subspace in each plot of attention, by the plot's name."""
PLOT_NAMES = (
    *("errors", "mistakes", *CURVE_NAMES, "reliability", "answered"),
    *("confusion", "tsne", "spectrum", "map", "clusters"),
    *("neighbours", "successes", "failures", "evidence", *_ATTENTION_PLOTS, "channels", "training", "subspaces"),
)


def reliability_diagram(answers: Answers) -> Figure:
    """Plot how often predictions come true against their probability, for images of classes that the model knows."""
    axes = unit_axes(*answers.kind.wording.reliability_axes)
    axes.plot([0, 100], [0, 100], ":", color=QUIET, linewidth=1)
    confidence, right, low, high = (
        100 * np.array([(probability, one.value, one.low, one.high) for probability, one in answers.reliability()]).T
    )
    axes.errorbar(confidence, right, np.abs([right - low, high - right]), fmt="o-", capsize=3, clip_on=False)
    return figure_of(axes)


def accuracy_by_share_answered(answers: Answers) -> Figure:
    """Plot the accuracy when only the most confident predictions are kept, against the share that is kept."""
    axes = Figure(figsize=(WIDTH, WIDTH - 0.4)).subplots()
    answered, right = answers.accuracy_by_share_answered()
    steady = answered * len(answers) >= min(_FEWEST_PREDICTIONS, len(answers) / 2)
    axes.plot(100 * answered[steady], 100 * right[steady], marker="o", markevery=[-1], clip_on=False)
    axes.set(
        xlabel="Predictions kept, the most confident first, %",
        ylabel="Accuracy of the kept predictions, %",
        xlim=(0, 100),
    )
    axes.set_ylim(max(0, min(100 * right[steady].min() - 5, 80)), 100)
    axes.grid(color="#eeeeee")
    return figure_of(axes)


def predicted_against_true(answers: NumberAnswers, quantity: str) -> Figure:
    """Plot each case's predicted number against its true number, and mark those that lie outside their intervals."""
    (values, low, high, _), truths = answers.outputs.T, answers.truths
    is_outside = (truths < low) | (truths > high)
    axes = Figure(figsize=(1.2 * WIDTH, 1.2 * WIDTH)).subplots()
    ends = [min(truths.min(), values.min()), max(truths.max(), values.max())]
    axes.plot(ends, ends, ":", color=QUIET, linewidth=1)
    for rows, marker, colour in ((~is_outside, "o", COLOURS[0]), (is_outside, "x", COLOURS[1])):
        axes.plot(truths[rows], values[rows], marker, color=colour, markersize=4, alpha=0.6, rasterized=True)
    axes.set(xlabel=f"True {quantity}", ylabel=f"Predicted {quantity}", aspect="equal")
    return figure_of(axes)


def confusion_matrix(truths: np.ndarray, predictions: np.ndarray, class_names: list[str], title: str) -> Figure:
    """Plot the confusion matrix of the commonest classes. `title` labels the axis of the predicted classes."""
    shown = np.sort(_commonest(np.concatenate([truths, predictions]), _MOST_CLASSES_IN_MATRIX))
    names, true = [class_names[label] for label in shown], shown[np.isin(shown, truths)]
    counts = np.array([np.bincount(predictions[truths == label], minlength=shown[-1] + 1)[shown] for label in true])
    totals = np.bincount(truths)[true, None]
    if (totals[:, 0] > counts.sum(axis=1)).any():
        counts = np.hstack([counts, totals - counts.sum(axis=1, keepdims=True)])
    shares = counts / np.maximum(totals, 1)

    lines = [name.split("\n") for name in names]
    cell = max(0.33, 0.17 * max(map(len, lines)))
    margin = 0.085 * max(len(line) for name_lines in lines for line in name_lines)
    width, height = (max(2.4, cell * count) + margin for count in counts.shape[::-1])
    figure = Figure(figsize=(width + 1.5, height + 0.6))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100), label="% of the row", shrink=0.7)
    for (row, column), count in np.ndenumerate(counts):
        if count:
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=9)
    axes.set_xticks(range(counts.shape[1]), [*names, "any other"][: counts.shape[1]], rotation=90)
    axes.set_yticks(range(len(true)), [class_names[label] for label in true])
    axes.set(xlabel=title, ylabel="True class")
    return figure


def tsne_map(evaluation: Evaluation, class_names: list[str]) -> Figure:
    queries = evaluation.queries.model
    queries = queries[np.random.default_rng(0).permutation(len(queries))[:MOST_LAYOUT_POINTS]]
    points = plane_layout(queries.vectors)
    figure = Figure(figsize=(8, 5.5))
    axes = figure.subplots()
    named = _commonest(queries.labels, len(_MARKERS) * (len(COLOURS) - 1))
    handles, names = [], [class_names[label] for label in named]
    x, y, unnamed = points[:, 0], points[:, 1], ~np.isin(queries.labels, named)
    others = axes.scatter(x[unnamed], y[unnamed], s=6, color="#dddddd")
    for index, label in enumerate(named):
        marker, colour = _MARKERS[index // (len(COLOURS) - 1)], COLOURS[index % (len(COLOURS) - 1)]
        handles.append(
            axes.scatter(
                x[queries.labels == label], y[queries.labels == label], s=14, color=colour, marker=marker, linewidths=0
            )
        )
    if unnamed.any():
        handles, names = [*handles, others], [*names, "other classes"]
    axes.set_axis_off()
    figure.legend(handles, names, loc="outside right center", markerscale=2, fontsize=9)
    return figure


def singular_values(evaluation: Evaluation) -> Figure:
    figure = Figure(figsize=(7, 3.2))
    axes = figure.subplots()
    systems = evaluation.metrics["protocols"]["against_each_other"]
    for name, title, colour in (("model", "Model", COLOURS[0]), ("untrained", "Untrained backbone", QUIET)):
        embedded, dimensions = getattr(evaluation.queries, name), evaluation.queries.model.vectors.shape[1]
        if embedded is None or embedded.vectors.shape[1] != dimensions:
            continue
        shares = spectrum(embedded.vectors)
        label = f"{title}: spectral decay {systems[name]['spectral_decay']:.2f}, in {dimensions} dimensions"
        axes.plot(np.arange(1, len(shares) + 1), 100 * shares, color=colour, label=label)
    axes.set(xlabel="Direction, strongest first", ylabel="Share of the singular values, %", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.legend()
    return figure


def _commonest(labels: np.ndarray, count: int) -> np.ndarray:
    present, sizes = np.unique(labels, return_counts=True)
    return present[np.argsort(-sizes, kind="stable")[:count]]


def training_curves(histories: list[list[Round]], joined: dict[str, float] | None, kept: int) -> Figure:
    """Plot each learner's training loss and validation by step, and mark the checkpoints of the first `kept` learners.

    A single learner gets a line for each metric of its validation score. Several learners get a line each for the
    score itself, and the score of the `joined` learners is drawn as a level.
    """
    figure = Figure(figsize=(9, 3.8))
    loss, validation = figure.subplots(1, 2, sharex=True)
    is_alone = len(histories) == 1
    for number, history in enumerate(histories):
        steps, colour = np.cumsum([past.steps for past in history]), "black" if is_alone else f"C{number}"
        loss.plot(steps, [past.loss for past in history], marker=".", color=colour)
        curves = {f"Network {number + 1}": [validation_score(past.metrics) for past in history]}
        if is_alone:
            curves = {
                METRIC_NAMES[name]: [past.metrics[name] for past in history] for name in deciding(history[0].metrics)
            }
        for label, values in curves.items():
            validation.plot(steps, 100 * np.array(values), marker=".", label=label)
            if number < kept:
                best = steps[best_round(history)], 100 * values[best_round(history)]
                validation.plot(*best, "o", color="black", fillstyle="none", markersize=9, label=_KEPT)
    if joined:
        score = 100 * validation_score(joined)
        validation.axhline(score, color="black", linestyle="--", linewidth=1, label=f"Joined model: {score:.1f}")
    # Only a model of one learner has a schedule with these events.
    history = histories[0]
    steps = np.cumsum([past.steps for past in history])
    tuning = [step - past.steps for step, past in zip(steps, history, strict=True) if past.phase == "fine-tuning"]
    for axes in (loss, validation):
        for step in steps[[past.split for past in history]]:
            axes.axvline(step, color=COLOURS[4], linestyle="--", linewidth=1, label="Subspace added")
        for step in steps[[past.undone for past in history]]:
            axes.axvline(step, color=COLOURS[4], linestyle=":", linewidth=1, label="Split undone")
        if tuning:
            axes.axvspan(tuning[0], steps[-1], color=QUIET, alpha=0.12, linewidth=0, label="Fine-tuning")
    loss.set(xlabel="Step", ylabel="Training loss")
    validation.set(xlabel="Step", ylabel="Validation, %" if is_alone else "Validation score, %")
    legend_entries = dict(zip(*reversed(validation.get_legend_handles_labels()), strict=True))
    labels = sorted(legend_entries, key=lambda label: label == _KEPT)
    figure.legend([legend_entries[label] for label in labels], labels, loc="outside lower center", ncols=6)
    return figure


def subspace_sizes(history: list[Round]) -> Figure:
    figure = Figure(figsize=(9, 2.6))
    axes = figure.subplots()
    edges = np.cumsum([0, *(past.steps for past in history)])
    below = np.zeros(len(history))
    for index, size in zip_longest(range(max(len(past.sizes) for past in history)), history[-1].sizes):
        above = below + [past.sizes[index] if index < len(past.sizes) else 0 for past in history]
        label = f"{index + 1}: {size} dimensions" if size else f"{index + 1}: undone"
        axes.stairs(above, edges, baseline=below, fill=True, label=label)
        below = above
    axes.set(xlabel="Step", ylabel="Dimensions", xlim=(0, edges[-1]), ylim=(0, below[-1]))
    figure.legend(title="Subspace", loc="outside right center", ncols=1 + len(history[-1].sizes) // 9, reverse=True)
    return figure


def report_plots(
    evaluation: Evaluation, attended: list[list[Attended]], of_classes: list[ClassExample], label_of: LabelOf
) -> dict[str, Figure]:
    """Return the plots that apply to this evaluation, by their names in `PLOT_NAMES`."""
    plots, retrieval, is_run_data = {}, evaluation.retrieval, evaluation.metrics["split"] != OTHER
    left_out = evaluation.dataset.kind.plots_left_out
    if isinstance(answers := evaluation.answers, NumberAnswers):
        plots["errors"] = predicted_against_true(
            answers, PlotLabels([target := evaluation.metrics["target"]])(target, 40)
        )
    elif answers:
        names = [*(label_of(label, 22) for label in answers.names), "no prediction"]
        predicted = (answers.predicted == NO_ANSWER) * len(names) + answers.predicted
        if "mistakes" not in left_out:
            plots["mistakes"] = confusion_matrix(answers.labels, predicted, names, "Predicted class")
        if known := answers[answers.is_known]:
            plots |= curve_plots(known, label_of)
            plots["reliability"] = reliability_diagram(known)
            if "answered" not in left_out:
                plots["answered"] = accuracy_by_share_answered(known)
    if evaluation.histories and is_run_data:
        model = evaluation.encoder.description
        # A learner that was left out is always the last one that was trained.
        kept = 0 if model.method == "untrained" else model.joined_learners
        plots["training"] = training_curves(evaluation.histories, evaluation.joined if kept > 1 else None, kept)
        if len(evaluation.in_pytorch.network.trainable.sizes) > 1:
            plots["subspaces"] = subspace_sizes(evaluation.histories[0])
    if of_classes:
        plots["evidence"] = examples.evidence_plot(evaluation, of_classes, label_of)
    if attended:
        for name, first in _ATTENTION_PLOTS.items():
            if first < len(attended):
                plots[name] = attention_plot(evaluation, attended, first, label_of)
        if channels := channel_plot(evaluation):
            plots["channels"] = channels
    if is_run_data and not (evaluation.histories and retrieval):
        clusters = examples.clusters_of(evaluation)
        plots["map"] = examples.picture_map(evaluation, clusters)
        plots["clusters"] = examples.cluster_sheets(evaluation, clusters)
    if retrieval is None:
        return plots | {"neighbours": neighbours_plot(evaluation, random_queries(evaluation), label_of)}
    truths, nearest = evaluation.queries.model.labels[retrieval.scored], retrieval.answers[retrieval.scored]
    names = [label_of(label, 22) for label in evaluation.class_names]
    if "confusion" not in left_out:
        plots["confusion"] = confusion_matrix(
            truths, nearest, names, f"Class of the nearest {nouns_of(evaluation.metrics).case}"
        )
    if "spectral_decay" in evaluation.metrics:
        plots |= {
            "tsne": tsne_map(evaluation, names),
            "spectrum": singular_values(evaluation),
        }
    for name, right in (("successes", True), ("failures", False)):
        if len(queries := choose_queries(evaluation, retrieval, right)):
            plots[name] = neighbours_plot(evaluation, queries, label_of)
    return plots
