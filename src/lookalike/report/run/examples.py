"""Queries with their nearest images and where the model attends, as in ADSL's figs. 4 and 5."""

from collections.abc import Callable, Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from PIL import Image

from lookalike.data.views import Views
from lookalike.evaluation.attending import STRONGEST, Attended
from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.metrics.retrieval import Retrieval, nearest
from lookalike.report.drawing import OUTLINE, RIGHT, WRONG

LabelOf = Callable[[str, int], str]
"""From a class's label and a width in letters to its name in a plot."""
_NEIGHBOURS, _MOST_QUERIES, _TITLE_WIDTH = 5, 7, 20
_ATTENTION = LinearSegmentedColormap.from_list("attention", ["#ffe10000", "#ffc40070", "#ff6a0098", "#e0003cb0"])
_OUTLINE_SIDE, MOST_SUBSPACES = 96, 8


def random_queries(evaluation: Evaluation) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(evaluation.rows))[:_MOST_QUERIES]


def choose_queries(evaluation: Evaluation, retrieval: Retrieval, right: bool) -> np.ndarray:
    """At random among those whose nearest image is right, or wrong, taking the classes in turn."""
    labels = evaluation.queries.model.labels
    rows = np.flatnonzero(retrieval.scored & ((retrieval.values["recall_at_1"] > 0) == right))
    rows = np.random.default_rng(0).permutation(rows)
    firsts = rows[np.sort(np.unique(labels[rows], return_index=True)[1])]
    chosen = np.concatenate([firsts, rows[~np.isin(rows, firsts)][: max(0, 4 - len(firsts))]])[:_MOST_QUERIES]
    return chosen[np.argsort(labels[chosen], kind="stable")]


def neighbours_plot(evaluation: Evaluation, queries: np.ndarray, label_of: LabelOf) -> Figure:
    embedded, searched, views = evaluation.queries.model, evaluation.searched, evaluation.encoder.views
    nearby = nearest(embedded[queries], searched, _NEIGHBOURS)
    shown = [*evaluation.rows[queries], *(evaluation.searched_rows[place] for own in nearby for place, _ in own)]
    names = {row: label_of(evaluation.dataset.cases[row].label, _TITLE_WIDTH) for row in shown}
    row_height = 1.5 * min(views.height / views.width, 1.3) + 0.25 + _title_height(names.values())
    figure = Figure(figsize=(9.5, row_height * len(queries)))
    grid = figure.subplots(len(queries), 1 + _NEIGHBOURS, squeeze=False)
    for line, query, found in zip(grid, queries, nearby, strict=True):
        for axes in line:
            axes.set_axis_off()
        name = names[evaluation.rows[query]]
        _draw_image(line[0], evaluation, evaluation.rows[query])
        line[0].set_title(f"Query\n{name}".strip(), fontsize=9, fontweight="bold")
        for axes, (place, similarity) in zip(line[1:], found, strict=False):
            right = embedded.truth[query : query + 1].matches(searched.truth[place : place + 1]).item()
            mark, colour = ("", "black") if not name else ("✓ ", RIGHT) if right else ("✗ ", WRONG)
            _draw_image(axes, evaluation, evaluation.searched_rows[place])
            axes.set_title(
                f"{mark}{similarity:.4f}\n{names[evaluation.searched_rows[place]]}".strip(), fontsize=9, color=colour
            )
    return figure


def attention_plot(evaluation: Evaluation, attended: list[list[Attended]], label_of: LabelOf) -> Figure:
    """As in A-grouping's figs. 3 to 5. In colour on grey, since shading would read as a radiograph's density."""
    views, shown = evaluation.encoder.views, attended[:MOST_SUBSPACES]
    labels = {evaluation.dataset.cases[one.row].label for own in shown for one in own}
    titles = {label: label_of(label, _TITLE_WIDTH) for label in labels}
    height = 3 * min(views.height / views.width, 1.3) + 0.55 + 2 * _title_height(titles.values())
    figure, names = Figure(figsize=(9.5, len(shown) * height + 0.7)), evaluation.encoder.subspaces.names
    ratios = [height] * len(shown) + [0.7]
    *panels, legend = figure.subfigures(len(ratios), squeeze=False, height_ratios=ratios)[:, 0]
    for panel, images, name in zip(panels, shown, names, strict=False):
        if len(attended) > 1:
            panel.suptitle(name.capitalize() + f" of {len(attended)}" * (len(shown) < len(names)), fontweight="bold")
        grid = panel.subplots(2, STRONGEST // 2).ravel()
        for axes in grid:
            axes.set_axis_off()
        for axes, one in zip(grid, images, strict=False):
            draw_map(axes, evaluation.images[one.row], views, one.map)
            axes.set_title(titles[evaluation.dataset.cases[one.row].label], fontsize=9)
    bar = legend.subplots(1, 3)
    for unused in bar[::2]:
        unused.set_axis_off()
    scale = ScalarMappable(Normalize(0, 100), _ATTENTION)
    legend.colorbar(scale, cax=bar[1], orientation="horizontal", label="Attention, % of the image's strongest")
    return figure


def draw_map(axes: Axes, image: Image.Image, views: Views, values: np.ndarray) -> None:
    """What is above 0 of (h, w), as a share of its peak."""
    left, top, right, bottom = views.evaluation_box(*image.size)
    shares, extent = 100 * values.clip(0) / max(values.max(), 1e-12), (left, right, bottom, top)
    axes.imshow(shares, _ATTENTION, vmin=0, vmax=100, extent=extent, interpolation="bilinear", zorder=1)
    axes.imshow(np.asarray(image.convert("L").convert("RGB")), extent=(0, image.width, image.height, 0))


def _title_height(names: Iterable[str]) -> float:
    return 0.15 * max((name.count("\n") + 1 for name in names), default=1)


def _draw_image(axes: Axes, evaluation: Evaluation, row: int) -> None:
    image, encoder = evaluation.images[row], evaluation.encoder
    axes.imshow(np.asarray(image), extent=(0, image.width, image.height, 0))
    attention = encoder.output(encoder.frozen_features([image])).attention
    if attention is not None:
        small = attention[0].mean(dim=0).cpu().numpy()
        smooth = np.asarray(Image.fromarray(small).resize((_OUTLINE_SIDE,) * 2, Image.Resampling.BILINEAR))
        left, top, right, bottom = encoder.views.evaluation_box(*image.size)
        centres = (np.arange(_OUTLINE_SIDE) + 0.5) / _OUTLINE_SIDE
        x, y = left + centres * (right - left), top + centres * (bottom - top)
        halfway = (smooth.min() + smooth.max()) / 2
        axes.contour(x, y, smooth, [halfway], colors=OUTLINE, linewidths=1.2)
