"""The `explain` command."""

from pathlib import Path

from PIL import Image

from lookalike.data.images.pictures import read_picture
from lookalike.data.images.reader import read_whole
from lookalike.explain.explanation import Explanation, explain
from lookalike.explain.spread import spread_of
from lookalike.models.encoder import Encoder
from lookalike.report.picture_file import check_picture_target
from lookalike.storage.atomic import atomic_path


def explain_files(
    encoder: Encoder,
    a: Path,
    b: Path,
    out: Path | None = None,
    overwrite: bool = False,
    hide_names: bool = False,
    appearance: float | None = None,
) -> Explanation:
    """With `out`, also draw it there."""
    if out:
        check_picture_target(out, (a, b), overwrite)
    shares = encoder.network.subspaces.shares(appearance=appearance)
    why = explain(*(spread_of(encoder, read_picture(path, encoder.views).reduced).weighted(shares) for path in (a, b)))
    if out:
        names = ["First image", "Second image"] if hide_names else [a.name, b.name]
        _draw(why, [read_whole(path, encoder.views.settings.window) for path in (a, b)], names, out)
    return why


def _draw(why: Explanation, images: list[Image.Image], names: list[str], out: Path) -> None:
    from lookalike.report.drawing import style
    from lookalike.report.explanation_plot import explanation_plot

    with style(), atomic_path(out) as temporary:
        explanation_plot(why, images, names).savefig(temporary, dpi=120)
