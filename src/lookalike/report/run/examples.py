"""Queries with their nearest images and where the model attends, as in ADSL's figs. 4 and 5."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from lookalike.evaluation.findings import Findings
from lookalike.explain.attending import STRONGEST, Attended
from lookalike.metrics.retrieval import Retrieval, nearest
from lookalike.report.drawing import RIGHT, WRONG, shortened

_NEIGHBOURS, _MOST_QUERIES = 5, 7
_OUTLINE_SIDE, _MOST_SUBSPACES = 96, 8


def random_queries(findings: Findings) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(findings.rows))[:_MOST_QUERIES]


def choose_queries(findings: Findings, retrieval: Retrieval, right: bool) -> np.ndarray:
    """At random among those whose nearest image is right, or wrong, taking the classes in turn."""
    labels = findings.queries.model.labels
    rows = np.flatnonzero(retrieval.scored & ((retrieval.values["recall_at_1"] > 0) == right))
    rows = np.random.default_rng(0).permutation(rows)
    firsts = rows[np.sort(np.unique(labels[rows], return_index=True)[1])]
    chosen = np.concatenate([firsts, rows[~np.isin(rows, firsts)][: max(0, 4 - len(firsts))]])[:_MOST_QUERIES]
    return chosen[np.argsort(labels[chosen], kind="stable")]


def neighbours_plot(findings: Findings, queries: np.ndarray) -> Figure:
    embedded, views = findings.queries.model, findings.encoder.views
    row_height = 1.5 * min(views.height / views.width, 1.3) + 0.4
    figure = Figure(figsize=(9.5, row_height * len(queries)))
    grid = figure.subplots(len(queries), 1 + _NEIGHBOURS, squeeze=False)
    for line, query, found in zip(grid, queries, nearest(embedded[queries], embedded, _NEIGHBOURS), strict=True):
        for axes in line:
            axes.set_axis_off()
        name = shortened(findings.class_names[embedded.labels[query]])
        draw_image(line[0], findings, query).set_title(f"Query\n{name}".strip(), fontsize=9, fontweight="bold")
        for axes, (row, similarity) in zip(line[1:], found, strict=False):
            right = embedded.labels[row] == embedded.labels[query]
            mark, colour = ("", "black") if not name else ("✓ ", RIGHT) if right else ("✗ ", WRONG)
            title = f"{mark}{similarity:.4f}\n{shortened(findings.class_names[embedded.labels[row]])}"
            draw_image(axes, findings, row).set_title(title.strip(), fontsize=9, color=colour)
    return figure


def attention_plot(findings: Findings, attended: list[list[Attended]]) -> Figure:
    """As in A-grouping's figs. 3 to 5."""
    views, shown = findings.encoder.views, attended[:_MOST_SUBSPACES]
    figure = Figure(figsize=(9.5, len(shown) * (3 * min(views.height / views.width, 1.3) + 0.85)))
    panels, names = figure.subfigures(len(shown), squeeze=False)[:, 0], findings.encoder.network.subspaces.names
    for panel, images, name in zip(panels, shown, names, strict=False):
        if len(attended) > 1:
            panel.suptitle(name.capitalize() + f" of {len(attended)}" * (len(shown) < len(names)), fontweight="bold")
        grid = panel.subplots(2, STRONGEST // 2).ravel()
        for axes in grid:
            axes.set_axis_off()
        for axes, one in zip(grid, images, strict=False):
            image = findings.images[one.row]
            left, top, right, bottom = views.evaluation_box(*image.size)
            shade = np.zeros((*one.map.shape, 4))
            shade[..., 3] = 0.8 * (1 - np.sqrt(one.map.clip(0) / max(one.map.max(), 1e-12)))
            axes.imshow(shade, extent=(left, right, bottom, top), interpolation="bilinear", zorder=1)
            axes.imshow(np.asarray(image), extent=(0, image.width, image.height, 0))
            axes.set_title(shortened(findings.dataset.samples[one.row].label), fontsize=9)
    return figure


def draw_image(axes: Axes, findings: Findings, query: int) -> Axes:
    image, encoder = findings.images[findings.rows[query]], findings.encoder
    axes.imshow(np.asarray(image), extent=(0, image.width, image.height, 0))
    attention = encoder.output(encoder.frozen_features([image])).attention
    if attention is not None:
        small = attention[0].mean(dim=0).cpu().numpy()
        smooth = np.asarray(Image.fromarray(small).resize((_OUTLINE_SIDE,) * 2, Image.Resampling.BILINEAR))
        left, top, right, bottom = encoder.views.evaluation_box(*image.size)
        centres = (np.arange(_OUTLINE_SIDE) + 0.5) / _OUTLINE_SIDE
        x, y, halfway = (
            left + centres * (right - left),
            top + centres * (bottom - top),
            (smooth.min() + smooth.max()) / 2,
        )
        axes.contour(x, y, smooth, [halfway], colors="#00e676", linewidths=1.2)
    return axes
