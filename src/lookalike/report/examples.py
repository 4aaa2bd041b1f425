"""The plots of a report that show images: nearest neighbours, maps of attention and evidence, clusters and channels."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image, ImageOps

from lookalike.data.views import Views
from lookalike.errors import counted
from lookalike.evaluation.examples import ClassExample
from lookalike.evaluation.protocols import EXAMPLES_PER_SUBSPACE, Attended
from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.metrics.embedding import MOST_LAYOUT_POINTS, kmeans, plane_layout
from lookalike.metrics.retrieval import Retrieval, nearest
from lookalike.networks.heads import ChannelHead, MaskHead
from lookalike.report.drawing import COLOURS, EVIDENCE_LABEL, HEAT, OUTLINE, RIGHT, WRONG, draw_map, spread_over_cluster

LabelOf = Callable[[str, int], str]
"""A function that takes a class label and a line width in characters, and returns the text to show in a plot."""
_NEIGHBOURS, _MOST_QUERIES, _TITLE_WIDTH = 5, 7, 16
# A plot of this width and height in inches is shrunk by a quarter to fit a sheet of A4, and its labels then have 8 pt.
_WIDTH, _MOST_HEIGHT, LABEL_POINTS = 9.5, 11.8, 11
SUBSPACES_IN_A_PLOT = 2
_ATTENTION = LinearSegmentedColormap.from_list("attention", ["#ffe10000", "#ffc40070", "#ff6a0098", "#e0003cb0"])
_OUTLINE_SIDE, MOST_SUBSPACES = 96, 8

_MOST_CLUSTERS, _IMAGES_OF_A_CLUSTER = len(COLOURS), 10
_MOST_MAP_COLUMNS, _CELL, _FRAME = 20, 72, 3

_MOST_CHANNEL_IMAGES = 5
_EVIDENCE_COLUMNS = 4


def random_queries(evaluation: Evaluation) -> np.ndarray:
    return np.random.default_rng(0).permutation(len(evaluation.rows))[:_MOST_QUERIES]


def choose_queries(evaluation: Evaluation, retrieval: Retrieval, right: bool) -> np.ndarray:
    """Choose example queries at random whose nearest image has the right class, or the wrong class if not `right`.

    One query of each class is chosen before any class gets a second.
    """
    labels = evaluation.queries.model.labels
    rows = np.flatnonzero(retrieval.scored & ((retrieval.values["recall_at_1"] > 0) == right))
    rows = np.random.default_rng(0).permutation(rows)
    firsts = rows[np.sort(np.unique(labels[rows], return_index=True)[1])]
    chosen = np.concatenate([firsts, rows[~np.isin(rows, firsts)][: max(0, 4 - len(firsts))]])[:_MOST_QUERIES]
    return chosen[np.argsort(labels[chosen], kind="stable")]


def neighbours_plot(evaluation: Evaluation, queries: np.ndarray, label_of: LabelOf) -> Figure:
    """Plot each query beside its nearest images, with attention outlined, as in figures 4 and 5 of the ADSL paper.

    Queries that would not fit on a printed page are left out.
    """
    embedded, searched, views = evaluation.queries.model, evaluation.searched, evaluation.encoder.views
    nearby = nearest(embedded[queries], searched, _NEIGHBOURS)
    shown = [
        *evaluation.rows[queries],
        *(evaluation.searched_rows[place] for neighbours in nearby for place, _ in neighbours),
    ]
    names = {row: label_of(evaluation.dataset.cases[row].label, _TITLE_WIDTH) for row in shown}
    row_height = 1.5 * min(views.height / views.width, 1.3) + 0.3 + _title_height(names.values())
    queries = queries[: max(1, int(_MOST_HEIGHT / row_height))]
    figure = Figure(figsize=(_WIDTH, row_height * len(queries)))
    grid = figure.subplots(len(queries), 1 + _NEIGHBOURS, squeeze=False)
    attention = _attention_of(evaluation, list(names))
    for line, query, neighbours in zip(grid, queries, nearby, strict=False):
        for axes in line:
            axes.set_axis_off()
        name = names[evaluation.rows[query]]
        _draw_image(line[0], evaluation, evaluation.rows[query], attention)
        line[0].set_title(f"Query\n{name}".strip(), fontsize=LABEL_POINTS, fontweight="bold")
        for axes, (place, similarity) in zip(line[1:], neighbours, strict=False):
            right = embedded.truth[query : query + 1].matches(searched.truth[place : place + 1]).item()
            mark, colour = ("", "black") if not name else ("✓ ", RIGHT) if right else ("✗ ", WRONG)
            _draw_image(axes, evaluation, evaluation.searched_rows[place], attention)
            axes.set_title(
                f"{mark}{similarity:.3f}\n{names[evaluation.searched_rows[place]]}".strip(),
                fontsize=LABEL_POINTS,
                color=colour,
            )
    return figure


def attention_plot(evaluation: Evaluation, attended: list[list[Attended]], first: int, label_of: LabelOf) -> Figure:
    """Plot the images that each subspace attends to most, as in figures 3 to 5 of the A-grouping paper.

    The plot shows `SUBSPACES_IN_A_PLOT` subspaces, from the one numbered `first`. Attention is drawn in colour on a
    grey image, since lighter and darker shading could be mistaken for density in a radiograph.
    """
    views, shown = evaluation.encoder.views, attended[first : first + SUBSPACES_IN_A_PLOT]
    labels = {evaluation.dataset.cases[image.row].label for images in shown for image in images}
    titles = {label: label_of(label, _TITLE_WIDTH) for label in labels}
    height = 3 * min(views.height / views.width, 1.3) + 0.55 + 2 * _title_height(titles.values())
    figure, names = Figure(figsize=(_WIDTH, len(shown) * height + 0.7)), evaluation.encoder.subspaces.names
    ratios = [height] * len(shown) + [0.7]
    *panels, legend = figure.subfigures(len(ratios), squeeze=False, height_ratios=ratios)[:, 0]
    for panel, images, name in zip(panels, shown, names[first:], strict=False):
        if len(attended) > 1:
            panel.suptitle(name.capitalize() + f" of {len(names)}" * (len(names) > MOST_SUBSPACES), fontweight="bold")
        grid = panel.subplots(2, EXAMPLES_PER_SUBSPACE // 2).ravel()
        for axes in grid:
            axes.set_axis_off()
        for axes, image in zip(grid, images, strict=False):
            _draw_attention(axes, evaluation.images[image.row], views, image.map)
            axes.set_title(titles[evaluation.dataset.cases[image.row].label], fontsize=LABEL_POINTS)
    bar = legend.subplots(1, 3)
    for unused in bar[::2]:
        unused.set_axis_off()
    scale = ScalarMappable(Normalize(0, 100), _ATTENTION)
    legend.colorbar(scale, cax=bar[1], orientation="horizontal", label="Attention, % of the image's maximum")
    return figure


def evidence_plot(evaluation: Evaluation, examples: list[ClassExample], label_of: LabelOf) -> Figure:
    """Plot each example with the evidence map of one of its true classes. Each map has its own colour scale."""
    views, rows = evaluation.encoder.views, math.ceil(len(examples) / _EVIDENCE_COLUMNS)
    names = [label_of(example.name, 20) for example in examples]
    height = 2.2 * min(views.height / views.width, 1) + 0.2 + _title_height(names)
    figure = Figure(figsize=(_WIDTH, rows * height + 1), layout=ConstrainedLayoutEngine(h_pad=0.1))
    grid = figure.subplots(rows, _EVIDENCE_COLUMNS, squeeze=False).ravel()
    for axes in grid:
        axes.set_axis_off()
    for axes, example, name in zip(grid, examples, names, strict=False):
        limit, title = max(float(np.abs(example.map).max()), 1e-9), f"{name}: {example.probability:.0%}"
        draw_map(axes, evaluation.images[example.row], example.map, example.box, limit, title)
        axes.title.set_fontsize(LABEL_POINTS)
    scale = ScalarMappable(Normalize(-100, 100), HEAT)
    label = f"{EVIDENCE_LABEL}\n(% of the image's strongest value)"
    figure.colorbar(scale, ax=grid, location="bottom", shrink=0.5, aspect=35, pad=0.02, label=label)
    return figure


def _draw_attention(axes: Axes, image: Image.Image, views: Views, values: np.ndarray) -> None:
    """Draw the positive part of a map (h, w) in colour over the grey image, scaled to the map's maximum."""
    left, top, right, bottom = views.evaluation_box(*image.size)
    shares, extent = 100 * values.clip(0) / max(values.max(), 1e-12), (left, right, bottom, top)
    axes.imshow(shares, _ATTENTION, vmin=0, vmax=100, extent=extent, interpolation="bilinear", zorder=1)
    axes.imshow(np.asarray(image.convert("L").convert("RGB")), extent=(0, image.width, image.height, 0))


def _title_height(names: Iterable[str]) -> float:
    return 0.18 * max((name.count("\n") + 1 for name in names), default=1)


def _attention_of(evaluation: Evaluation, rows: list[int]) -> dict[int, np.ndarray]:
    """Return the head's mean attention (h, w) for the image of each row, or nothing if the head has no attention."""
    encoder, size, maps = evaluation.in_pytorch, evaluation.in_pytorch.backend.batch_size, dict[int, np.ndarray]()
    for batch in (rows[start : start + size] for start in range(0, len(rows), size)):
        attention = encoder.output(encoder.frozen_features([evaluation.images[row] for row in batch])).attention
        if attention is None:
            break
        maps |= zip(batch, attention.float().mean(dim=1).cpu().numpy(), strict=True)
    return maps


def _draw_image(axes: Axes, evaluation: Evaluation, row: int, attention: dict[int, np.ndarray]) -> None:
    image = evaluation.images[row]
    axes.imshow(np.asarray(image), extent=(0, image.width, image.height, 0))
    if row in attention:
        smooth = np.asarray(Image.fromarray(attention[row]).resize((_OUTLINE_SIDE,) * 2, Image.Resampling.BILINEAR))
        left, top, right, bottom = evaluation.encoder.views.evaluation_box(*image.size)
        centres = (np.arange(_OUTLINE_SIDE) + 0.5) / _OUTLINE_SIDE
        x, y = left + centres * (right - left), top + centres * (bottom - top)
        halfway = (smooth.min() + smooth.max()) / 2
        axes.contour(x, y, smooth, [halfway], colors=OUTLINE, linewidths=1.2)


def clusters_of(evaluation: Evaluation) -> list[np.ndarray]:
    """Cluster the queries and return each cluster's rows, with the largest cluster and the most typical image first."""
    vectors = evaluation.queries.model.vectors
    assignments = kmeans(vectors, min(_MOST_CLUSTERS, math.ceil(math.sqrt(len(vectors) / 4))), most_restarts=3)
    members = sorted(
        (np.flatnonzero(assignments == cluster) for cluster in np.unique(assignments)), key=len, reverse=True
    )
    return [rows[np.argsort(-vectors[rows] @ vectors[rows].mean(axis=0), kind="stable")] for rows in members]


def picture_map(evaluation: Evaluation, clusters: list[np.ndarray]) -> Figure:
    """Plot a t-SNE map as a grid of thumbnails, with one image in each cell, framed in its cluster's colour."""
    colours = {query: colour for rows, colour in zip(clusters, COLOURS, strict=False) for query in rows.tolist()}
    queries = np.random.default_rng(0).permutation(len(evaluation.rows))[:MOST_LAYOUT_POINTS]
    columns = min(_MOST_MAP_COLUMNS, 2 * math.ceil(math.sqrt(len(queries))))
    grid = np.array([columns, math.ceil(0.7 * columns)])
    cells = (plane_layout(evaluation.queries.model.vectors[queries]) * (grid - 1)).round().astype(int)
    sheet = Image.new("RGB", tuple((grid * _CELL).tolist()), "white")
    for cell, query in dict(zip(map(tuple, cells.tolist()), queries.tolist(), strict=True)).items():
        small = ImageOps.fit(evaluation.images[evaluation.rows[query]], (_CELL - 2 * _FRAME - 2,) * 2)
        sheet.paste(ImageOps.expand(small, _FRAME, colours[query]), (cell[0] * _CELL, cell[1] * _CELL))
    figure = Figure(figsize=(10, 7))
    axes = figure.subplots()
    axes.imshow(np.asarray(sheet))
    axes.set_axis_off()
    return figure


def cluster_sheets(evaluation: Evaluation, clusters: list[np.ndarray]) -> Figure:
    figure, side = Figure(figsize=(_WIDTH, 1.3 * len(clusters))), 2 * _CELL
    panels = figure.subplots(len(clusters), squeeze=False)[:, 0]
    for number, (axes, rows, colour) in enumerate(zip(panels, clusters, COLOURS, strict=False), 1):
        strip = Image.new("RGB", (_IMAGES_OF_A_CLUSTER * side, side), "white")
        for place, index in enumerate(spread_over_cluster(len(rows), _IMAGES_OF_A_CLUSTER)):
            small = ImageOps.fit(evaluation.images[evaluation.rows[rows[index]]], (side - 4 * _FRAME,) * 2)
            strip.paste(ImageOps.expand(small, _FRAME, colour), (place * side, 0))
        axes.imshow(np.asarray(strip))
        axes.set_title(f"Cluster {number}: {counted(len(rows), 'image')}", fontsize=LABEL_POINTS, loc="left")
        axes.set_axis_off()
    return figure


@torch.no_grad()
def channel_plot(evaluation: Evaluation) -> Figure | None:
    """Plot where each subspace's strongest channel responds, as in figure 5 of the A-grouping paper.

    Return None if the model's head does not weight channels.
    """
    encoder, trainable = evaluation.in_pytorch, evaluation.in_pytorch.network.eval().trainable
    if not isinstance(trainable.head, MaskHead | ChannelHead):
        return None
    images = [evaluation.images[row] for row in evaluation.rows[random_queries(evaluation)[:_MOST_CHANNEL_IMAGES]]]
    features = trainable.features(encoder.frozen_features(images).float())
    channels, maps = strongest_channels(trainable.head.weighted(features)[:, :, :MOST_SUBSPACES].cpu().numpy())
    columns, views = 1 + channels.shape[1], encoder.views
    side = min(1.9, _WIDTH / columns)
    figure = Figure(figsize=(side * columns, len(images) * (side * min(views.height / views.width, 1.3) + 0.4)))
    grid = figure.subplots(len(images), columns, squeeze=False)
    for line, image, image_channels, image_maps in zip(grid, images, channels, maps, strict=True):
        line[0].imshow(np.asarray(image))
        for number, (axes, channel, values) in enumerate(zip(line[1:], image_channels, image_maps, strict=True), 1):
            _draw_attention(axes, image, views, (values - values.min()).reshape(features.shape))
            axes.set_title(f"Subspace {number}\nchannel {channel}", fontsize=LABEL_POINTS)
        for axes in line:
            axes.set_axis_off()
    return figure


def strongest_channels(weighted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each subspace's channel with the largest absolute mean response (B, K), and its map (B, K, N).

    `weighted` has the shape (images B, positions N, subspaces K, channels C). A map is negated if its mean is negative.
    """
    responses = weighted.mean(axis=1, keepdims=True)
    channels = np.abs(responses).argmax(axis=3, keepdims=True)
    maps = np.take_along_axis(weighted * np.sign(responses), channels, axis=3)
    return channels[:, 0, :, 0], maps[..., 0].transpose(0, 2, 1)
