"""A look over the images that needs no labels: a map of them, and a sheet of each cluster."""

import math

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps

from lookalike.evaluation.run_evaluation import Evaluation
from lookalike.metrics.clustering import kmeans
from lookalike.metrics.projection import MOST_POINTS, plane_layout
from lookalike.report.drawing import COLOURS

_MOST_CLUSTERS, _IMAGES_OF_A_CLUSTER = len(COLOURS), 10
_MOST_COLUMNS, _CELL, _FRAME = 20, 72, 3


def clusters_of(evaluation: Evaluation) -> list[np.ndarray]:
    """The queries of each, from the largest cluster, and from its most typical image."""
    vectors = evaluation.queries.model.vectors
    found = kmeans(vectors, min(_MOST_CLUSTERS, math.ceil(math.sqrt(len(vectors) / 4))), most_restarts=3)
    members = sorted((np.flatnonzero(found == one) for one in np.unique(found)), key=len, reverse=True)
    return [rows[np.argsort(-vectors[rows] @ vectors[rows].mean(axis=0), kind="stable")] for rows in members]


def picture_map(evaluation: Evaluation, clusters: list[np.ndarray]) -> Figure:
    """One image for each cell of a grid over a t-SNE map, framed in its cluster's colour."""
    colours = {query: colour for rows, colour in zip(clusters, COLOURS, strict=False) for query in rows.tolist()}
    queries = np.random.default_rng(0).permutation(len(evaluation.rows))[:MOST_POINTS]
    columns = min(_MOST_COLUMNS, 2 * math.ceil(math.sqrt(len(queries))))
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
    figure, side = Figure(figsize=(10, 1.3 * len(clusters))), 2 * _CELL
    panels = figure.subplots(len(clusters), squeeze=False)[:, 0]
    for number, (axes, rows, colour) in enumerate(zip(panels, clusters, COLOURS, strict=False), 1):
        strip = Image.new("RGB", (_IMAGES_OF_A_CLUSTER * side, side), "white")
        # Evenly from the most typical to the least, so that a cluster does not look purer than it is.
        for place, index in enumerate(np.unique(np.linspace(0, len(rows) - 1, _IMAGES_OF_A_CLUSTER).round())):
            small = ImageOps.fit(evaluation.images[evaluation.rows[rows[int(index)]]], (side - 4 * _FRAME,) * 2)
            strip.paste(ImageOps.expand(small, _FRAME, colour), (place * side, 0))
        axes.imshow(np.asarray(strip))
        axes.set_title(f"Cluster {number}: {len(rows):,} images", fontsize=9, loc="left")
        axes.set_axis_off()
    return figure
