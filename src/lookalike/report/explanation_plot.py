"""An explanation as one picture."""

from itertools import islice, product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle
from PIL import Image

from lookalike.data.views import Box
from lookalike.explain.explanation import Explanation
from lookalike.report.case_plots import draw_image_shares
from lookalike.report.drawing import AGAINST, FOR, OUTLINE, QUIET, SIGNED
from lookalike.report.plot_labels import PlotLabels

_LARGEST_SIDE, _MOST_FINDINGS = 800, 3


def explanation_plot(why: Explanation, images: list[Image.Image], names: list[str]) -> Figure:
    several, labels = len(why.subspaces) > 1, PlotLabels(names, "image")
    has_cases = why.parts_a is not None
    whole_figure = Figure(figsize=(11.5 if several else 9, 9.4 if why.findings or has_cases else 6.4))
    figure: Figure | SubFigure = whole_figure
    if why.findings or has_cases:
        figure, below = whole_figure.subfigures(2, squeeze=False, height_ratios=[6.4, 3])[:, 0]
        if has_cases:
            draw_image_shares(below, why)
        else:
            _draw_evidence(below, why, images)
    figure.suptitle(f"Similarity {why.similarity:.4f}", fontsize=14, fontweight="bold")
    if several:
        panels = figure.subplot_mosaic([["a", "b", "shares"], ["map a", "map b", "shares"]], width_ratios=[3, 3, 1.6])
        _draw_shares(panels["shares"], why.subspaces, why.subspace_names)
    else:
        panels = figure.subplot_mosaic([["a", "b"], ["map a", "map b"]])
    maps = why.map_a.sum(axis=0), why.map_b.sum(axis=0)
    reach = max(float(np.abs(maps).max()), 1e-9)
    sides = zip("ab", images, names, maps, (why.box_a, why.box_b), (why.whole_a, why.whole_b), strict=True)
    for side, image, name, shares, box, whole in sides:
        small = image.copy()
        small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        _show(panels[side], small, labels(name, 40))
        for rank, pair in enumerate(why.pairs, 1):
            _mark(panels[side], pair[side], rank)
        axes = panels[f"map {side}"]
        # An image's share falls with the size of its case, so one scale would leave the larger one's map blank.
        overlay = _overlay(axes, shares, box, max(float(np.abs(shares).max()), 1e-9) if has_cases else reach)
        if has_cases:
            figure.colorbar(overlay, ax=axes, label="A region's share")
        title = f"Regions add {shares.sum():.4f}" + (
            f", {'the rest' if has_cases or why.refinements else 'the image as a whole'} {whole:.4f}" if whole else ""
        )
        _show(axes, small.convert("L").convert("RGB"), title)
    label = "A region's share of the similarity: red speaks for the match, and blue against it"
    if not has_cases:
        both = [panels["map a"], panels["map b"]]
        figure.colorbar(overlay, ax=both, location="bottom", shrink=0.7, aspect=40, label=label)
    figure.supxlabel(
        "Equal numbers mark the strongest pairs of matching regions. A research tool, not a medical device.",
        color=QUIET,
        fontsize=9,
    )
    return whole_figure


def _draw_evidence(figure: SubFigure, why: Explanation, images: list[Image.Image]) -> None:
    shown = dict(islice(why.findings.items(), _MOST_FINDINGS))
    panels, labels = figure.subplots(1, 2 * _MOST_FINDINGS), PlotLabels(shown)
    reach = max(float(np.abs([own[f"map_{side}"] for own in shown.values() for side in "ab"]).max()), 1e-9)
    for axes in panels:
        axes.set_axis_off()
    sides = list(zip("ab", ("first", "second"), images, (why.box_a, why.box_b), strict=True))
    for axes, ((name, own), (side, which, image, box)) in zip(panels, product(shown.items(), sides), strict=False):
        chance, small = own[f"probability_{side}"], image.convert("L").convert("RGB")
        small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        overlay = _overlay(axes, own[f"map_{side}"], box, reach)
        _show(axes, small, f"{labels(name, 20)}\n{which}: {'no answer' if chance is None else f'{chance:.0%}'}")
    label = "What a region adds to the log-odds of the likeliest findings"
    figure.colorbar(overlay, ax=panels, location="bottom", shrink=0.55, aspect=40, label=label)


def _overlay(axes: Axes, shares: np.ndarray, box: Box, reach: float) -> AxesImage:
    left, top, right, bottom = box
    extent = left, right, bottom, top
    return axes.imshow(
        shares, SIGNED, vmin=-reach, vmax=reach, alpha=0.6, extent=extent, interpolation="bilinear", zorder=1
    )


def _draw_shares(bars: Axes, shares: np.ndarray, names: list[str]) -> None:
    count = len(shares)
    bars.barh(range(count), shares, color=[FOR if share > 0 else AGAINST for share in shares], height=0.5)
    for row, share in enumerate(shares):  # Right of zero also for a negative bar, where it meets no name.
        bars.annotate(f"{share:.4f}", (max(share, 0), row), (3, 0), textcoords="offset points", va="center")
    bars.set_yticks(range(count), [name.capitalize() for name in names])
    bars.set(title="Each subspace's share", ylim=(max(count, 8) - 0.5, -0.5))
    bars.set_xlim(min(0, shares.min()), max(shares.max(), 0) + 0.45 * np.abs(shares).max() + 1e-6)


def _show(axes: Axes, image: Image.Image, title: str) -> None:
    """The image fills the unit square, so that boxes given as fractions land on it."""
    axes.imshow(np.asarray(image), extent=(0, 1, 1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()


def _mark(axes: Axes, box: Box, rank: int) -> None:
    left, top, right, bottom = box
    axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor=OUTLINE, linewidth=1.5))
    axes.text(left, top, str(rank), va="top", fontsize=8, bbox={"facecolor": OUTLINE, "pad": 1, "linewidth": 0})
