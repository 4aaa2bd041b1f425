"""The pictures that `explain` draws of a match or a prediction. `volume_pictures.py` has those for volumes."""

import math
from collections.abc import Callable
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from PIL import Image

from lookalike.data.views import Box
from lookalike.explain import Explanation
from lookalike.io.slides import Slide
from lookalike.prediction.evidence import Evidence
from lookalike.report.drawing import (
    AGAINST,
    EVIDENCE_LABEL,
    FOR,
    OUTLINE,
    QUIET,
    SIGNED,
    PlotLabels,
    draw_image,
    draw_map,
)

_THUMBNAIL_SIDE = 900
_LARGEST_SIDE, _MOST_FINDINGS = 800, 3
_MOST_CLASSES, _EVIDENCE_COLUMNS = 7, 4


def _draw_image_contributions(figure: SubFigure, explanation: Explanation) -> None:
    """Draw how much each image of two cases contributes to their similarity, as bars or as tiles on the slide."""
    for axes, shares, images in zip(
        figure.subplots(1, 2),
        (explanation.parts_a, explanation.parts_b),
        (explanation.images_a, explanation.images_b),
        strict=True,
    ):
        assert shares is not None
        if len(shares) == 1:
            axes.set_axis_off()
        elif all(image["box"] for image in images) and len({Path(image["path"]).parent for image in images}) == 1:
            _draw_tiles(figure, axes, shares, images)
        else:
            draw_contributions(axes, shares, "Image, in the case's order")


def draw_contributions(axes: Axes, shares: np.ndarray, label: str) -> None:
    """Draw a bar for each image's contribution to a similarity. The images are numbered from 1."""
    axes.bar(
        np.arange(len(shares)) + 1, shares, 1 if len(shares) > 60 else 0.8, color=np.where(shares > 0, FOR, AGAINST)
    )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=label, ylabel="Contribution", xlim=(0.4, len(shares) + 0.6))


def _draw_tiles(figure: SubFigure, axes: Axes, shares: np.ndarray, images: list[dict[str, Any]]) -> None:
    slide, limit = Slide(Path(images[0]["path"]).parent), max(float(np.abs(shares).max()), 1e-9)
    axes.imshow(np.asarray(slide.thumbnail(_THUMBNAIL_SIDE).convert("L").convert("RGB")), extent=(0, *slide.size, 0))
    squares = [Rectangle(image["box"][:2], *[image["box"][2] - image["box"][0]] * 2) for image in images]
    # If all contributions are positive, a scale centred on zero would make the tiles look alike, so the scale covers
    # only their range.
    colours, limits = (
        ("Reds", (shares[shares > 0].min(initial=limit), limit)) if shares.min() >= 0 else (SIGNED, (-limit, limit))
    )
    tiles = PatchCollection(squares, cmap=colours, alpha=0.6, array=shares, clim=limits, linewidth=0)
    axes.add_collection(tiles)
    best = squares[int(shares.argmax())]
    axes.add_patch(
        Rectangle(best.get_xy(), best.get_width(), best.get_height(), fill=False, edgecolor=OUTLINE, linewidth=1.5)
    )
    axes.set_axis_off()
    figure.colorbar(tiles, ax=axes, shrink=0.8, label="Contribution of a tile")


def explanation_plot(explanation: Explanation, images: list[Image.Image], names: list[str]) -> Figure:
    """Draw two images with their best-matching regions, and maps of how much each region adds to their similarity."""
    has_subspaces, labels = len(explanation.subspaces) > 1, PlotLabels(names, "image")
    has_cases = explanation.parts_a is not None
    whole_figure = Figure(figsize=(11.5 if has_subspaces else 9, 9.4 if explanation.findings or has_cases else 6.4))
    figure: Figure | SubFigure = whole_figure
    if explanation.findings or has_cases:
        figure, below = whole_figure.subfigures(2, squeeze=False, height_ratios=[6.4, 3])[:, 0]
        if has_cases:
            _draw_image_contributions(below, explanation)
        else:
            _draw_evidence(below, explanation, images)
    figure.suptitle(f"Similarity {explanation.similarity:.4f}", fontsize=14, fontweight="bold")
    if has_subspaces:
        panels = figure.subplot_mosaic([["a", "b", "shares"], ["map a", "map b", "shares"]], width_ratios=[3, 3, 1.6])
        _draw_subspace_contributions(panels["shares"], explanation.subspaces, explanation.subspace_names)
    else:
        panels = figure.subplot_mosaic([["a", "b"], ["map a", "map b"]])
    maps = explanation.map_a.sum(axis=0), explanation.map_b.sum(axis=0)
    limit = max(float(np.abs(maps).max()), 1e-9)
    sides = zip(
        "ab",
        images,
        names,
        maps,
        (explanation.box_a, explanation.box_b),
        (explanation.whole_a, explanation.whole_b),
        strict=True,
    )
    for side, image, name, shares, box, whole in sides:
        small = image.copy()
        small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        draw_image(panels[side], small, labels(name, 40))
        for rank, pair in enumerate(explanation.pairs, 1):
            _draw_numbered_box(panels[side], pair[side], rank)
        title = f"This map adds up to {shares.sum():.4f}"
        if whole:
            remainder = "all else" if has_cases or explanation.refinements else "the image as a whole"
            title += f",\nand {remainder} adds {whole:.4f}"
        # The more images a case has, the less each of them contributes. A shared colour scale would leave the larger
        # case's map blank.
        side_limit = max(float(np.abs(shares).max()), 1e-9) if has_cases else limit
        overlay = draw_map(panels[f"map {side}"], small, shares, box, side_limit, title)
        if has_cases:
            figure.colorbar(overlay, ax=panels[f"map {side}"], label="Contribution of a region")
    label = "Each region's contribution: red raises the similarity, and blue lowers it"
    if not has_cases:
        both = [panels["map a"], panels["map b"]]
        figure.colorbar(overlay, ax=both, location="bottom", shrink=0.7, aspect=40, label=label)
    figure.supxlabel(
        "Equal numbers mark the strongest pairs of matching regions. A research tool, not a medical device.",
        color=QUIET,
        fontsize=9,
    )
    return whole_figure


def _draw_evidence(figure: SubFigure, explanation: Explanation, images: list[Image.Image]) -> None:
    """Draw, for the likeliest findings, how much each region of both images adds to the finding's log-odds."""
    shown = dict(islice(explanation.findings.items(), _MOST_FINDINGS))
    panels, labels = figure.subplots(1, 2 * _MOST_FINDINGS), PlotLabels(shown)
    limit = max(float(np.abs([evidence[f"map_{side}"] for evidence in shown.values() for side in "ab"]).max()), 1e-9)
    for axes in panels:
        axes.set_axis_off()
    sides = list(zip("ab", ("first", "second"), images, (explanation.box_a, explanation.box_b), strict=True))
    for axes, ((name, evidence), (side, which, image, box)) in zip(panels, product(shown.items(), sides), strict=False):
        probability, small = evidence[f"probability_{side}"], image.copy()
        small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        title = f"{labels(name, 20)}\n{which}: {'no prediction' if probability is None else f'{probability:.0%}'}"
        overlay = draw_map(axes, small, evidence[f"map_{side}"], box, limit, title)
    label = "What a region adds to the log-odds of the likeliest findings"
    figure.colorbar(overlay, ax=panels, location="bottom", shrink=0.55, aspect=40, label=label)


def evidence_plot(evidence: Evidence, image: Image.Image, title: str, class_names: Callable[[str], str]) -> Figure:
    """Draw an image beside the maps of its evidence for the first few classes, which share one colour scale."""
    names, small = list(map(class_names, evidence.classes[:_MOST_CLASSES])), image.copy()
    small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    labels, file = PlotLabels(names), PlotLabels([title], "image")
    columns = min(1 + len(names), _EVIDENCE_COLUMNS)
    rows, height = math.ceil((1 + len(names)) / columns), 3 * min(image.height / image.width, 1.3) + 0.7
    figure = Figure(figsize=(max(3 * columns, 8.5), rows * height + 1.1))
    panels = figure.subplots(rows, columns, squeeze=False).ravel()
    for axes in panels:
        axes.set_axis_off()
    draw_image(panels[0], small, file(title, 30))
    limit = max(float(np.abs(evidence.maps[:_MOST_CLASSES]).max()), 1e-9)
    for row, (axes, name) in enumerate(zip(panels[1:], names, strict=False)):
        caption = f"{labels(name, 26)}: no prediction"
        if not evidence.unfamiliar:
            sums = f"map {evidence.maps[row].sum():+.1f}, no region {evidence.whole[row]:+.1f}"
            caption = f"{labels(name, 26)}: {evidence.probabilities[row]:.1%}\n{sums}"
        overlay = draw_map(axes, small, evidence.maps[row], evidence.box, limit, caption)
    figure.colorbar(overlay, ax=panels, location="bottom", shrink=0.6, aspect=40, label=EVIDENCE_LABEL)
    remark = "The two numbers add up to the log-odds against the other classes, or against a finding's absence."
    if evidence.unfamiliar:
        remark = "The image is unlike the training images, so do not trust these maps."
    figure.supxlabel(f"{remark} Not a medical device.", color=QUIET, fontsize=9)
    return figure


def _draw_subspace_contributions(bars: Axes, shares: np.ndarray, names: list[str]) -> None:
    count = len(shares)
    bars.barh(range(count), shares, color=[FOR if share > 0 else AGAINST for share in shares], height=0.5)
    # The value of a negative bar is also written to the right of zero, where it cannot overlap a name.
    for row, share in enumerate(shares):
        bars.annotate(f"{share:.4f}", (max(share, 0), row), (3, 0), textcoords="offset points", va="center")
    bars.set_yticks(range(count), [name.capitalize() for name in names])
    # The layout ignores a title's width, so the title ends at the panel's right edge to stay inside the picture.
    bars.set_title("Contribution of\neach subspace", fontsize=10, loc="right")
    bars.set_ylim(max(count, 8) - 0.5, -0.5)
    bars.set_xlim(min(0, shares.min()), max(shares.max(), 0) + 0.45 * np.abs(shares).max() + 1e-6)


def _draw_numbered_box(axes: Axes, box: Box, rank: int) -> None:
    left, top, right, bottom = box
    axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor=OUTLINE, linewidth=1.5))
    axes.text(left, top, str(rank), va="top", fontsize=8, bbox={"facecolor": OUTLINE, "pad": 1, "linewidth": 0})
