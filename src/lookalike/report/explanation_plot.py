"""An explanation as one picture."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from lookalike.data.views import Box
from lookalike.explain.explanation import Explanation
from lookalike.report.drawing import QUIET
from lookalike.report.plot_labels import PlotLabels

# Red speaks for the match, and blue against it.
_COLOURS, _FOR, _AGAINST = "RdBu_r", "#b2182b", "#2166ac"
_LARGEST_SIDE = 800


def explanation_plot(why: Explanation, images: list[Image.Image], names: list[str]) -> Figure:
    several, labels = len(why.subspaces) > 1, PlotLabels(names, "image")
    figure = Figure(figsize=(11.5 if several else 9, 6.4))
    figure.suptitle(f"Similarity {why.similarity:.4f}", fontsize=14, fontweight="bold")
    if several:
        panels = figure.subplot_mosaic([["a", "b", "shares"], ["map a", "map b", "shares"]], width_ratios=[3, 3, 1.6])
        _draw_shares(panels["shares"], why.subspaces, why.subspace_names)
    else:
        panels = figure.subplot_mosaic([["a", "b"], ["map a", "map b"]])
    maps = why.map_a.sum(axis=0), why.map_b.sum(axis=0)
    reach = max(float(np.abs(maps).max()), 1e-9)
    sides = zip("ab", images, names, maps, (why.box_a, why.box_b), (why.whole_a, why.whole_b), strict=True)
    for side, image, name, shares, (left, top, right, bottom), whole in sides:
        small = image.copy()
        small.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
        _show(panels[side], small, labels(name, 40))
        for rank, pair in enumerate(why.pairs, 1):
            _mark(panels[side], pair[side], rank)
        axes = panels[f"map {side}"]
        overlay = axes.imshow(
            shares,
            _COLOURS,
            vmin=-reach,
            vmax=reach,
            alpha=0.6,
            extent=(left, right, bottom, top),
            interpolation="bilinear",
            zorder=1,
        )
        title = f"Regions add {shares.sum():.4f}" + (f", the image as a whole {whole:.4f}" if whole else "")
        _show(axes, small.convert("L").convert("RGB"), title)
    label = "A region's share of the similarity: red speaks for the match, and blue against it"
    figure.colorbar(
        overlay, ax=[panels["map a"], panels["map b"]], location="bottom", shrink=0.7, aspect=40, label=label
    )
    figure.supxlabel(
        "Equal numbers mark the strongest pairs of matching regions. A research tool, not a medical device.",
        color=QUIET,
        fontsize=9,
    )
    return figure


def _draw_shares(bars: Axes, shares: np.ndarray, names: list[str]) -> None:
    count = len(shares)
    bars.barh(range(count), shares, color=[_FOR if share > 0 else _AGAINST for share in shares], height=0.5)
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
    axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, edgecolor="#00e676", linewidth=1.5))
    axes.text(left, top, str(rank), va="top", fontsize=8, bbox={"facecolor": "#00e676", "pad": 1, "linewidth": 0})
