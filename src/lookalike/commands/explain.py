"""The `explain` command."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from lookalike.data.images.held import AnyImage, whole_image
from lookalike.data.images.pictures import read_picture
from lookalike.explain.explanation import Explanation, explain
from lookalike.explain.spread import spread_of
from lookalike.models.encoder import Encoder
from lookalike.report.picture_file import check_picture_target, write_picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def explain_images(
    encoder: Encoder,
    a: AnyImage,
    b: AnyImage,
    out: Path | None,
    overwrite: bool,
    hide_names: bool,
    appearance: float | None,
) -> tuple[Explanation, Callable[[], "Figure"]]:
    """Also returns a way to plot it. With `out`, it is drawn there."""
    if out:
        check_picture_target(out, (a, b), overwrite)
    shares, window = encoder.network.subspaces.shares(appearance=appearance), encoder.views.settings.window
    why = explain(*(spread_of(encoder, read_picture(one, encoder.views).reduced).weighted(shares) for one in (a, b)))

    def plot() -> "Figure":
        from lookalike.report.explanation_plot import explanation_plot

        names = ["First image", "Second image"] if hide_names else [a.name, b.name]
        return explanation_plot(why, [whole_image(one, window) for one in (a, b)], names)

    if out:
        write_picture(plot, out)
    return why, plot
