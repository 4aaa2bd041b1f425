"""Queries beside the cases that were found for them."""

import io
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from lookalike.data.images.pictures import Picture
from lookalike.gallery.case import as_unicode
from lookalike.gallery.search import Result
from lookalike.gallery.store import Gallery
from lookalike.report.drawing import QUIET
from lookalike.report.plot_labels import PlotLabels

_MOST_COLUMNS, _INCHES = 10, 1.5


def search_sheet(
    found: Sequence[tuple[Picture, Result]], gallery: Gallery, hide_names: bool, class_names: Callable[[str], str]
) -> Figure:
    """A line for each query, and for each class of its differential if that was asked for."""
    classes = {case.label for _, result in found for case, _ in result.neighbours}
    labels = PlotLabels(map(class_names, classes.union(*(result.probabilities for _, result in found))))
    files, lines = PlotLabels((as_unicode(query.path.name) for query, _ in found if not hide_names), "image"), []
    for number, (query, result) in enumerate(found, 1):
        name = f"Query {number}" if hide_names else files(as_unicode(query.path.name))
        parts = [
            (
                f"{labels(class_names(label))} {share:.1%}",
                list(compress(result.neighbours, (one == label for one in result.found_for))),
            )
            for label, share in result.probabilities.items()
        ] or [("unlike the gallery" * result.unfamiliar, result.neighbours)]
        for remark, cases in parts:
            starts = range(0, max(len(cases), 1), _MOST_COLUMNS)
            lines += [(query.reduced, f"{name}\n{remark}", cases[start : start + _MOST_COLUMNS]) for start in starts]
    columns = 1 + max(len(cases) for _, _, cases in lines)
    aspect = min(float(np.median([image.height / image.width for image, _, _ in lines])), 1.3)
    titles = [title for _, title, _ in lines] + [f"\n{labels(class_names(label))}" for label in classes]
    height = _INCHES * aspect + 0.25 + 0.15 * max(title.count("\n") for title in titles)
    figure = Figure(figsize=(max(_INCHES * columns, 5), height * len(lines) + 0.3))
    for line, (image, title, cases) in zip(figure.subplots(len(lines), columns, squeeze=False), lines, strict=True):
        for axes in line:
            axes.set_axis_off()
        _show(line[0], image, title, "bold")
        for axes, (case, similarity) in zip(line[1:], cases, strict=False):
            if preview := gallery.preview(case.id):
                _show(axes, Image.open(io.BytesIO(preview)), f"{similarity:.4f}\n{labels(class_names(case.label))}")
    figure.supxlabel("Above each case: its similarity and label. Not a medical device.", color=QUIET, fontsize=9)
    return figure


def _show(axes: Axes, image: Image.Image, title: str, weight: str = "normal") -> None:
    axes.imshow(np.asarray(image))
    axes.set_title(title, fontsize=9, fontweight=weight)
