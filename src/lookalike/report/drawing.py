"""The style that all plots share, and writing plots and pages to files."""

import base64
import io
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.rcsetup import cycler
from PIL import Image, ImageDraw, ImageOps

from lookalike.console import warn
from lookalike.errors import some_of
from lookalike.io.pictures import as_jpeg
from lookalike.storage.atomic import remove, write_bytes

# --- HTML from templates, with every value escaped.

PLOT_DPI = 130
_PNG_WIDTH = slice(16, 20)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def png_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def jpeg_url(image: Image.Image, side: int) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(image, side)).decode()


def _percent(share: float) -> str:
    """Nearly all and nearly none are not rounded to all and none."""
    return f"{share:.1%}" if 0 < share < 0.005 or 0.995 <= share < 1 else f"{share:.0%}"


def _inches(plot: str) -> float:
    """The width at which the plot of this `png_url` was drawn."""
    return round(int.from_bytes(base64.b64decode(plot.partition(",")[2][:32])[_PNG_WIDTH]) / PLOT_DPI, 2)


_TEMPLATES = Environment(loader=PackageLoader("lookalike.report"), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters |= {"percent": _percent, "counted": "{:,}".format, "inches": _inches}


# --- The look that all plots share, and their way into files and pages.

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


# --- Users' names as labels of a plot: wrapped, distinct from each other, and in a font that has their letters.

_MOST_LINES = 3


class PlotLabels:
    def __init__(self, names: Iterable[str], kind: str = "class") -> None:
        """Make it within `style()` and before the figure, since it may add a font to the style."""
        self._names = sorted(set(names))
        self.stand_ins = {name: f"{kind} {number}" for number, name in enumerate(self._names, 1) if not _draws(name)}
        """For the names that no installed font can draw."""
        if key := [f"{stand_in} is {name}" for name, stand_in in self.stand_ins.items()]:
            warn(f"No installed font has the letters of some names, so in plots {some_of(key)}. Try the Noto fonts.")
        self._by_width: dict[int, dict[str, str]] = {}

    def __call__(self, name: str, width: int = 20) -> str:
        if width not in self._by_width:
            short = {one: _wrapped(one, width, _MOST_LINES) for one in self._names}
            counts = Counter(short.values())
            whole = {one: _wrapped(one, width, None) for one, own in short.items() if counts[own] > 1}
            self._by_width[width] = short | whole | self.stand_ins
        return self._by_width[width][name]


def _wrapped(name: str, width: int, most_lines: int | None) -> str:
    lines = textwrap.wrap(name, width)
    if most_lines and len(lines) > most_lines:
        lines = [*lines[: most_lines - 1], f"…{name[1 - width :]}"]
    return "\n".join(lines)


def _draws(name: str) -> bool:
    lacking = frozenset(map(ord, "".join(name.split()))) - _letters(str(font_manager.findfont("DejaVu Sans")))
    if not lacking:
        return True
    for file in _installed_fonts():
        if lacking <= _letters(file):
            family = font_manager.ttfFontProperty(FT2Font(file)).name
            if family not in matplotlib.rcParams["font.family"]:
                font_manager.fontManager.addfont(file)  # Matplotlib's list may be older than the font.
                matplotlib.rcParams["font.family"] = [*matplotlib.rcParams["font.family"], family]
            return True
    return False


@cache
def _installed_fonts() -> list[str]:
    """Upright ones first. A font of last resort has a box for every letter."""
    files = (file for file in font_manager.findSystemFonts() if "lastresort" not in Path(file).name.lower())
    return sorted(files, key=lambda file: (any(word in file.lower() for word in ("bold", "italic", "oblique")), file))


@cache
def _letters(file: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):
        if (font := FT2Font(file)).scalable:
            return frozenset(font.get_charmap())
    return frozenset()


# --- A sheet of small images.

COLUMNS = 6
_CELL, _GAP, _TITLE_HEIGHT = 160, 6, 36


def contact_sheet(images: list[Image.Image], title: str) -> bytes:
    """As a PNG file."""
    pitch = _CELL + _GAP
    sheet = Image.new(
        "RGB", (COLUMNS * pitch + _GAP, _TITLE_HEIGHT + math.ceil(len(images) / COLUMNS) * pitch), "white"
    )
    ImageDraw.Draw(sheet).text((_GAP, _GAP), title, fill="black", font_size=18)
    for index, image in enumerate(images):
        row, column = divmod(index, COLUMNS)
        sheet.paste(
            ImageOps.pad(image, (_CELL, _CELL), color="white"), (_GAP + column * pitch, _TITLE_HEIGHT + row * pitch)
        )
    content = io.BytesIO()
    sheet.save(content, "PNG")
    return content.getvalue()
