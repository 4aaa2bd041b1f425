"""What the embedding of the queries looks like."""

import numpy as np
from matplotlib.figure import Figure

from lookalike.evaluation.findings import Findings
from lookalike.metrics.projection import MOST_POINTS, plane_layout
from lookalike.metrics.retrieval import Retrieval
from lookalike.metrics.spectrum import spectrum
from lookalike.report.drawing import COLOURS, QUIET, shortened

_MOST_CLASSES_IN_MATRIX = 24
_MARKERS = "o^s"


def confusion_matrix(findings: Findings, retrieval: Retrieval) -> Figure:
    scored = retrieval.scored
    truths, answers = findings.queries.model.labels[scored], retrieval.answers[scored]
    shown = np.sort(_commonest(np.concatenate([truths, answers]), _MOST_CLASSES_IN_MATRIX))
    names = [shortened(findings.class_names[label]) for label in shown]
    counts = np.array([np.bincount(answers[truths == label], minlength=shown[-1] + 1)[shown] for label in shown])
    totals = np.bincount(truths, minlength=shown[-1] + 1)[shown, None]
    if (totals[:, 0] > counts.sum(axis=1)).any():
        counts = np.hstack([counts, totals - counts.sum(axis=1, keepdims=True)])
    shares = counts / np.maximum(totals, 1)

    side = float(np.clip(2.5 + 0.4 * len(shown), 4.5, 9))
    figure = Figure(figsize=(side + 0.8, side))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(100 * shares, cmap="Blues", vmin=0, vmax=100), label="% of the row", shrink=0.7)
    for (row, column), count in np.ndenumerate(counts):
        if count:
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(counts.shape[1]), [*names, "any other"][: counts.shape[1]], rotation=45, ha="right")
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="Class of the nearest image", ylabel="Class of the query")
    return figure


def tsne_map(findings: Findings) -> Figure:
    queries = findings.queries.model
    queries = queries[np.random.default_rng(0).permutation(len(queries))[:MOST_POINTS]]
    points = plane_layout(queries.vectors)
    figure = Figure(figsize=(8, 5.5))
    axes = figure.subplots()
    named = _commonest(queries.labels, len(_MARKERS) * (len(COLOURS) - 1))
    handles, names = [], [shortened(findings.class_names[label]) for label in named]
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


def singular_values(findings: Findings) -> Figure:
    figure = Figure(figsize=(7, 3.2))
    axes = figure.subplots()
    systems = findings.metrics["protocols"]["against_each_other"]
    for name, title, colour in (("model", "Model", COLOURS[0]), ("untrained", "Untrained backbone", QUIET)):
        shares = spectrum(getattr(findings.queries, name).vectors)
        label = f"{title}: spectral decay {systems[name]['spectral_decay']:.2f}"
        axes.plot(np.arange(1, len(shares) + 1), 100 * shares, color=colour, label=label)
    axes.set(xlabel="Direction, strongest first", ylabel="Share of the singular values, %", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.legend()
    return figure


def _commonest(labels: np.ndarray, count: int) -> np.ndarray:
    present, sizes = np.unique(labels, return_counts=True)
    return present[np.argsort(-sizes, kind="stable")[:count]]
