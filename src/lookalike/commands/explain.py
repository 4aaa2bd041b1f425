"""The `explain` command."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lookalike.console import warn
from lookalike.data.images.held import AnyImage, whole_image
from lookalike.data.images.pictures import read_picture
from lookalike.errors import LookalikeError
from lookalike.explain.explanation import Explanation, explain
from lookalike.explain.spread import spread_of
from lookalike.gallery.evidence import Answering, evidence_in
from lookalike.models.encoder import Encoder
from lookalike.report.picture_file import check_picture_target, write_picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def explain_images(
    encoder: Encoder,
    predictor: Answering | None,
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
    pair = [read_picture(one, encoder.views).reduced for one in (a, b)]
    why = explain(*(spread_of(encoder, one).weighted(shares) for one in pair))
    try:
        why = replace(why, findings=evidence_in(pair, encoder, predictor))
    except LookalikeError as error:
        warn(f"The findings' evidence is left out. {error}")

    def plot() -> "Figure":
        from lookalike.report.explanation_plot import explanation_plot

        names = ["First image", "Second image"] if hide_names else [a.name, b.name]
        return explanation_plot(why, [whole_image(one, window) for one in (a, b)], names)

    if out:
        write_picture(plot, out)
    return why, plot
