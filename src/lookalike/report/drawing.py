"""The look that all plots share, and their way into files and pages."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from lookalike.report.rendering import PLOT_DPI, png_url
from lookalike.storage.atomic import remove, write_bytes

# Red speaks for a match, and blue against it.
SIGNED, FOR, AGAINST = "RdBu_r", "#b2182b", "#2166ac"
# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#999999", "#f0e442"]
RIGHT, WRONG, QUIET = "#0072b2", "#d55e00", "#777777"
OUTLINE = "#00e676"
_FORMATS = ("pdf", "png")


@contextmanager
def style() -> Iterator[None]:
    settings = {
        "text.parse_math": False,  # A label with dollar signs stays text.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.prop_cycle": cycler(color=COLOURS),
        "figure.constrained_layout.use": True,
        "font.family": ["DejaVu Sans"],
        "font.size": 10,
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
    with matplotlib.rc_context(settings):  # type: ignore[arg-type]
        yield


def publish(figure: Figure, stem: Path) -> str:
    """Save the figure as PNG and PDF, and return it as a data URL."""
    for suffix in _FORMATS:
        content = io.BytesIO()
        figure.savefig(content, format=suffix, dpi=PLOT_DPI)
        write_bytes(stem.with_name(f"{stem.name}.{suffix}"), content.getvalue())
        figure.set_layout_engine("none")  # Laying it out again would take as long as drawing it.
    return png_url(content.getvalue())


def unpublish(stem: Path) -> None:
    for suffix in _FORMATS:
        remove(stem.with_name(f"{stem.name}.{suffix}"))


def as_png(plot: Callable[[], Figure]) -> bytes:
    content = io.BytesIO()
    with style():
        plot().savefig(content, format="png", dpi=100)
    return content.getvalue()
