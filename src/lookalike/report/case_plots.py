"""Each image's share in a match between cases."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import SubFigure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from lookalike.data.images.slides import Slide
from lookalike.explain.explanation import Explanation
from lookalike.report.drawing import AGAINST, FOR, OUTLINE, SIGNED

_THUMBNAIL_SIDE = 900


def draw_image_shares(figure: SubFigure, why: Explanation) -> None:
    for axes, shares, images in zip(
        figure.subplots(1, 2), (why.parts_a, why.parts_b), (why.images_a, why.images_b), strict=True
    ):
        assert shares is not None
        if len(shares) == 1:
            axes.set_axis_off()
        elif all(one["box"] for one in images) and len({Path(one["path"]).parent for one in images}) == 1:
            _draw_tiles(figure, axes, shares, images)
        else:
            axes.bar(
                np.arange(len(shares)) + 1,
                shares,
                1 if len(shares) > 60 else 0.8,
                color=np.where(shares > 0, FOR, AGAINST),
            )
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.set(xlabel="Image, in the case's order", ylabel="Its share", xlim=(0.4, len(shares) + 0.6))


def _draw_tiles(figure: SubFigure, axes: Axes, shares: np.ndarray, images: list[dict[str, Any]]) -> None:
    slide, reach = Slide(Path(images[0]["path"]).parent), max(float(np.abs(shares).max()), 1e-9)
    axes.imshow(np.asarray(slide.thumbnail(_THUMBNAIL_SIDE).convert("L").convert("RGB")), extent=(0, *slide.size, 0))
    squares = [Rectangle(one["box"][:2], *[one["box"][2] - one["box"][0]] * 2) for one in images]
    # Where all tiles speak for the match, they differ little against zero.
    colours, limits = (
        ("Reds", (shares[shares > 0].min(initial=reach), reach)) if shares.min() >= 0 else (SIGNED, (-reach, reach))
    )
    tiles = PatchCollection(squares, cmap=colours, alpha=0.6, array=shares, clim=limits, linewidth=0)
    axes.add_collection(tiles)
    best = squares[int(shares.argmax())]
    axes.add_patch(
        Rectangle(best.get_xy(), best.get_width(), best.get_height(), fill=False, edgecolor=OUTLINE, linewidth=1.5)
    )
    axes.set_axis_off()
    figure.colorbar(tiles, ax=axes, shrink=0.8, label="A tile's share")
