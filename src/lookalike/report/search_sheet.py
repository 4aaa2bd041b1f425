"""Queries beside the cases that were found for them."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from lookalike.data.cases.contents import image_of
from lookalike.data.cases.stack import CaseFiles
from lookalike.data.images.pictures import Picture
from lookalike.data.images.reader import UnreadableImage
from lookalike.data.images.tones import Window
from lookalike.gallery.case import GalleryCase, as_unicode
from lookalike.gallery.search import Result
from lookalike.gallery.store import Gallery
from lookalike.report.drawing import QUIET
from lookalike.report.plot_labels import PlotLabels

_MOST_COLUMNS, _INCHES, _LARGEST_SIDE = 10, 1.5, 320


def search_sheet(
    found: Sequence[tuple[Picture, Result]],
    gallery: Gallery,
    hide_names: bool,
    class_names: Callable[[str], str],
    window: Window | None,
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
            lines += [
                (
                    query.reduced,
                    f"{name}\n{remark}",
                    [(*one, result.best_images.get(one[0].id)) for one in cases[start : start + _MOST_COLUMNS]],
                )
                for start in starts
            ]
    columns = 1 + max(len(cases) for _, _, cases in lines)
    aspect = min(float(np.median([image.height / image.width for image, _, _ in lines])), 1.3)
    titles = [title for _, title, _ in lines] + [f"\n{labels(class_names(label))}" for label in classes]
    height = _INCHES * aspect + 0.25 + 0.15 * max(title.count("\n") for title in titles)
    figure = Figure(figsize=(max(_INCHES * columns, 5), height * len(lines) + 0.3))
    for line, (image, title, own) in zip(figure.subplots(len(lines), columns, squeeze=False), lines, strict=True):
        for axes in line:
            axes.set_axis_off()
        _show(line[0], image, title, "bold")
        for axes, (case, similarity, best) in zip(line[1:], own, strict=False):
            shown, which = _picture(case, best[0]["number"] if best else None, gallery, window)
            if shown:
                _show(axes, shown, f"{similarity:.4f}{which}\n{labels(class_names(case.label))}")
    figure.supxlabel("Above each case: its similarity and label. Not a medical device.", color=QUIET, fontsize=9)
    return figure


def _picture(
    case: GalleryCase, number: int | None, gallery: Gallery, window: Window | None
) -> tuple[Image.Image | None, str]:
    """Of a case, the image that matched best, if its files are still as they were."""
    if number is not None and isinstance(item := case.input, CaseFiles) and str(item.stamp()) == case.stamp:
        with suppress(UnreadableImage):
            return image_of(item, number, window, _LARGEST_SIDE), f", no. {number + 1}"
    return (Image.open(io.BytesIO(preview)) if (preview := gallery.preview(case.id)) else None), ""


def _show(axes: Axes, image: Image.Image, title: str, weight: str = "normal") -> None:
    axes.imshow(np.asarray(image))
    axes.set_title(title, fontsize=9, fontweight=weight)
