"""Why two cases are alike, for the command, the model object and the server."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lookalike.console import warn
from lookalike.data.cases.stack import Item, Stack, as_stack
from lookalike.data.images.archives import file_of
from lookalike.data.images.held import whole_image
from lookalike.data.images.pictures import read_picture
from lookalike.errors import LookalikeError
from lookalike.explain.cases import explain_cases, of_best_images
from lookalike.explain.explanation import Explanation, explain
from lookalike.explain.spread import Refiner, spread_of
from lookalike.gallery.evidence import Answering, evidence_in
from lookalike.models.encoder import Encoder
from lookalike.report.picture_file import check_picture_target, write_picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def explain_images(
    encoder: Encoder,
    predictor: Answering | None,
    a: Item,
    b: Item,
    out: Path | None,
    overwrite: bool,
    hide_names: bool,
    appearance: float | None,
    refine: Refiner | None = None,
) -> tuple[Explanation, Callable[[], "Figure"]]:
    """Also returns a way to plot it. With `out`, it is drawn there."""
    if out:
        check_picture_target(out, [one for item in (a, b) for one in as_stack(item).members], overwrite)
    shares, window = encoder.network.subspaces.shares(appearance=appearance), encoder.views.settings.window
    if isinstance(a, Stack) or isinstance(b, Stack):
        return _explain_cases(encoder, as_stack(a), as_stack(b), shares, refine, out, hide_names)
    pair = [read_picture(one, encoder.views).reduced for one in (a, b)]
    first, second = (spread_of(encoder, one).weighted(shares) for one in pair)
    why = explain(first.refined(refine), second)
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


def _explain_cases(
    encoder: Encoder,
    a: Stack,
    b: Stack,
    shares: list[float],
    refine: Refiner | None,
    out: Path | None,
    hide_names: bool,
) -> tuple[Explanation, Callable[[], "Figure"]]:
    cases = encoder.encode_case(a), encoder.encode_case(b)
    why, *sides = explain_cases(encoder, *cases, shares, refine)

    def plot() -> "Figure":
        from lookalike.report.explanation_plot import explanation_plot

        pairs = list(zip(cases, sides, strict=True))
        parts = [case.contents.parts[side.number] for case, side in pairs]
        images = [part.read(encoder.views.settings.window) for part in parts]
        names = ["First case", "Second case"] if hide_names else [file_of(part.path).name for part in parts]
        titles = [f"{name} ({side.number + 1}/{len(side.shares)})" for name, side in zip(names, sides, strict=True)]
        return explanation_plot(of_best_images(why, *sides), images, titles)

    if out:
        write_picture(plot, out)
    return why, plot
