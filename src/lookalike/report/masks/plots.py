"""Masks as plots: ADSL's figs. 6 and 7."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from lookalike.data.class_names import ClassNames
from lookalike.evaluation.masks.assessment import Example
from lookalike.metrics.overlap import THRESHOLDS
from lookalike.report.plot_labels import PlotLabels
from lookalike.segment.frames import at_size
from lookalike.segment.overlay import with_outline


def threshold_curves(curves: Mapping[str, tuple[Sequence[float], float]]) -> Figure:
    """Each name has its Dice at every threshold, and the threshold that was used."""
    figure = Figure(figsize=(8 if len(curves) > 1 else 6, 3.6))
    axes = figure.subplots()
    for name, (curve, used) in curves.items():
        (line,) = axes.plot(THRESHOLDS, 100 * np.array(curve), label=name)
        axes.plot(used, 100 * np.interp(used, THRESHOLDS, curve), "o", color=line.get_color())
    axes.set(xlabel="Threshold on the map", ylabel="Mean Dice, %", xlim=(0, 1), ylim=(0, 100))
    if len(curves) > 1:
        figure.legend(loc="outside right center")
    return figure


def examples_plot(examples: Sequence[Example], class_names: ClassNames) -> Figure:
    labels = PlotLabels(class_names(one.label) for one in examples)
    titles = ["Image", "Map", "Proxy mask", "Prediction", *(["Truth"] if examples[0].truth is not None else [])]
    figure, grid = _grid(len(examples), len(titles), examples[0].image)
    for line, one in zip(grid, examples, strict=True):
        line[0].imshow(one.image)
        line[0].set_ylabel(
            labels(class_names(one.label), 16) + ("" if one.dice is None else f"\nDice {100 * one.dice:.0f}")
        )
        drawn = line[1].imshow(one.map, cmap="magma", vmin=0, vmax=1)
        line[2].imshow(one.proxy, cmap="gray", vmin=0, vmax=1)
        line[3].imshow(with_outline(one.image, one.prediction))
        if one.truth is not None:
            line[4].imshow(with_outline(one.image, one.truth))
    for axes, title in zip(grid[0], titles, strict=True):
        axes.set_title(title, fontsize=10)
    figure.colorbar(drawn, cax=grid[-1, 1].inset_axes((0.1, -0.2, 0.8, 0.08)), orientation="horizontal", label="Map")
    return figure


def sources_plot(rows: Sequence[Mapping[str, Any]], examples: Sequence[tuple[Image.Image, Any]]) -> Figure:
    """A line for each source, and for each example its map and the U-Net's mask."""
    figure, grid = _grid(1 + len(rows), 2 * len(examples), examples[0][0])
    for index, (image, truth) in enumerate(examples):
        left, right, size = grid[:, 2 * index], grid[:, 2 * index + 1], image.size[::-1]
        left[0].imshow(image)
        right[0].imshow(with_outline(image, at_size(truth, size) > 0.5))
        for line, row in enumerate(rows, 1):
            own = {kind: at_size(np.array(values[index]), size) for kind, values in row["examples"].items()}
            if "maps" in own:
                left[line].imshow(own["maps"], cmap="magma", vmin=0, vmax=100)
            right[line].imshow(with_outline(image, own["predictions"] > 50))
    for axes, name in zip(grid[:, 0], ["Image and truth", *(row["name"] for row in rows)], strict=True):
        axes.set_ylabel(name.replace(", ", ",\n").replace(" (", "\n("), rotation=0, ha="right", va="center", fontsize=9)
    return figure


def _grid(lines: int, columns: int, image: Image.Image) -> tuple[Figure, np.ndarray]:
    width = min(1.8, 8.6 / columns)
    figure = Figure(figsize=(width * columns + 0.9, lines * width * min(image.height / image.width, 1.3) + 0.3))
    grid = figure.subplots(lines, columns, squeeze=False)
    axes: Axes
    for axes in grid.ravel():
        axes.set(xticks=[], yticks=[], frame_on=False)
    return figure, grid
