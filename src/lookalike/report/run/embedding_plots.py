"""What the embedding of the queries looks like."""

import numpy as np
from matplotlib.figure import Figure

from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.metrics.projection import MOST_POINTS, plane_layout
from lookalike.metrics.spectrum import spectrum
from lookalike.report.drawing import COLOURS, QUIET

_MOST_CLASSES_IN_MATRIX = 24
_MARKERS = "o^s"


def confusion_matrix(truths: np.ndarray, answers: np.ndarray, class_names: list[str], title: str) -> Figure:
    """`title` is that of the answers."""
    shown = np.sort(_commonest(np.concatenate([truths, answers]), _MOST_CLASSES_IN_MATRIX))
    names, true = [class_names[label] for label in shown], shown[np.isin(shown, truths)]
    counts = np.array([np.bincount(answers[truths == label], minlength=shown[-1] + 1)[shown] for label in true])
    totals = np.bincount(truths)[true, None]
    if (totals[:, 0] > counts.sum(axis=1)).any():
        counts = np.hstack([counts, totals - counts.sum(axis=1, keepdims=True)])
    shares = counts / np.maximum(totals, 1)

    lines = [name.split("\n") for name in names]
    cell, margin = max(0.33, 0.17 * max(map(len, lines))), 0.085 * max(len(line) for own in lines for line in own)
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
    queries = queries[np.random.default_rng(0).permutation(len(queries))[:MOST_POINTS]]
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
