"""The picture that `search` draws: each query beside its matches."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from lookalike.data.cases import CaseFiles, image_of
from lookalike.gallery.search import Result
from lookalike.gallery.store import Gallery, GalleryCase, as_unicode
from lookalike.io.pictures import Picture
from lookalike.io.raster import Window
from lookalike.io.reader import UnreadableImage
from lookalike.io.video import frame_title
from lookalike.report.drawing import (
    QUIET,
    PlotLabels,
)

_MOST_COLUMNS, _RESULT_INCHES, _RESULT_SIDE = 10, 1.5, 320


def search_sheet(
    results: Sequence[tuple[Picture, Result]],
    gallery: Gallery,
    hide_names: bool,
    class_names: Callable[[str], str],
    window: Window | None,
) -> Figure:
    """Draw one row for each query with its nearest cases, or one row for each class in its differential if asked."""
    classes = {case.label for _, result in results for case, _ in result.neighbours}
    labels = PlotLabels(map(class_names, classes.union(*(result.probabilities for _, result in results))))
    files, lines = PlotLabels((as_unicode(query.path.name) for query, _ in results if not hide_names), "image"), []
    for number, (query, result) in enumerate(results, 1):
        name = f"Query {number}" if hide_names else files(as_unicode(query.path.name))
        parts = [
            (
                f"{labels(class_names(label))} {share:.1%}",
                list(compress(result.neighbours, (found_for == label for found_for in result.found_for))),
            )
            for label, share in result.probabilities.items()
        ] or [("unlike the gallery" * result.unfamiliar, result.neighbours)]
        for remark, cases in parts:
            starts = range(0, max(len(cases), 1), _MOST_COLUMNS)
            lines += [
                (
                    query.reduced,
                    f"{name}\n{remark}",
                    [(*match, result.best_images.get(match[0].id)) for match in cases[start : start + _MOST_COLUMNS]],
                )
                for start in starts
            ]
    columns = 1 + max(len(cases) for _, _, cases in lines)
    aspect = min(float(np.median([image.height / image.width for image, _, _ in lines])), 1.3)
    titles = [title for _, title, _ in lines] + [f"\n{labels(class_names(label))}" for label in classes]
    height = _RESULT_INCHES * aspect + 0.25 + 0.15 * max(title.count("\n") for title in titles)
    figure = Figure(figsize=(max(_RESULT_INCHES * columns, 5), height * len(lines) + 0.3))
    for line, (image, title, matches) in zip(figure.subplots(len(lines), columns, squeeze=False), lines, strict=True):
        for axes in line:
            axes.set_axis_off()
        _show_result(line[0], image, title, "bold")
        for axes, (case, similarity, best) in zip(line[1:], matches, strict=False):
            shown, which = _result_picture(case, best[0] if best else None, gallery, window)
            if shown:
                _show_result(axes, shown, f"{similarity:.4f}{which}\n{labels(class_names(case.label))}")
    figure.supxlabel("Above each case: its similarity and label. Not a medical device.", color=QUIET, fontsize=9)
    return figure


def _result_picture(
    case: GalleryCase, best: dict[str, Any] | None, gallery: Gallery, window: Window | None
) -> tuple[Image.Image | None, str]:
    """Return the picture to show for a search result, and a suffix for its title.

    For a case of many images whose files are unchanged, this is the image that matched best. Otherwise it is the
    gallery's thumbnail.
    """
    if best and isinstance(item := case.input, CaseFiles) and str(item.stamp()) == case.stamp:
        with suppress(UnreadableImage):
            return image_of(item, best["number"], window, _RESULT_SIDE), f", {best['title']}"
    title = frame_title(Path(case.path))
    return (
        Image.open(io.BytesIO(preview)) if (preview := gallery.preview(case.id)) else None
    ), f", {title}" if title else ""


def _show_result(axes: Axes, image: Image.Image, title: str, weight: str = "normal") -> None:
    axes.imshow(np.asarray(image))
    axes.set_title(title, fontsize=9, fontweight=weight)
