"""What all plots and pages share: the HTML templates, the plot style and colours, labels, and saving to files."""

import base64
import io
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.image import AxesImage
from matplotlib.rcsetup import cycler
from PIL import Image

from lookalike.console import warn
from lookalike.data.views import Box
from lookalike.errors import counted, some_of
from lookalike.io.pictures import as_jpeg
from lookalike.report.tables import amount
from lookalike.storage.atomic import remove, write_bytes

PLOT_DPI = 130
_PNG_WIDTH_BYTES = slice(16, 20)

# Red marks what raises a similarity, and blue marks what lowers it.
SIGNED, FOR, AGAINST = "RdBu_r", "#b2182b", "#2166ac"
# This is Okabe and Ito's palette, whose colours colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#000000", "#999999", "#f0e442"]
RIGHT, WRONG, QUIET = "#0072b2", "#d55e00", "#777777"
HEAT = LinearSegmentedColormap.from_list("heat", ["#0a5cffb0", "#29a3ff70", "#80808000", "#ff7a1a70", "#f00020b0"])
"""The colours of a signed map that lies over an image. The image shows through where the map is near zero."""
EVIDENCE_LABEL = "What a region adds to the log-odds: red speaks for the class, and blue against it"
OUTLINE = "#00e676"
_FORMATS = ("pdf", "png")

_MOST_LABEL_LINES = 3
_SECTION, _FEWEST_SECTIONS = re.compile(r"<h2[^>]*>([^<]*)</h2>"), 2


def render(template: str, **values: Any) -> str:
    """Fill an HTML template with the values, all of which are escaped. A page shows the value `run_name` at its top."""
    return with_contents(_TEMPLATES.get_template(template).render({"run_name": "", "written": written()} | values))


def written() -> str:
    """Return the sentence that dates a page or a model card."""
    return f"Written on {date.today().isoformat()} by lookalike {version('lookalike')}."


def with_contents(page: str) -> str:
    """Return the page with links to its sections in front of the first section, replacing any such links that it has.

    Users' text in the page is escaped, so it cannot be mistaken for a heading.
    """
    page = re.sub(r"<nav .*?</nav>", "", page)
    if len(titles := _SECTION.findall(page)) < _FEWEST_SECTIONS or "<body>" not in page:
        return page
    anchors = [re.sub(r"\W+", "-", title.casefold()).strip("-") for title in titles]
    links = "".join(f'<a href="#{anchor}">{title}</a> ' for anchor, title in zip(anchors, titles, strict=True))
    openings = (f'<h2 id="{anchor}">' for anchor in anchors)
    page = _SECTION.sub(lambda heading: f"{next(openings)}{heading[1]}</h2>", page)
    return page.replace("<h2 ", f'<nav aria-label="Contents"><b>Contents</b> {links}</nav><h2 ', 1)


def plot_url(png: bytes, stem: Path) -> str:
    """Return a plot as a data URL, which also names the plot's files so that a page can offer them for download."""
    return f"data:image/png;name={stem.name};base64,{base64.b64encode(png).decode()}"


def jpeg_url(image: Image.Image, side: int) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(image, side)).decode()


def _percent(share: float) -> str:
    """Format a share as a whole percentage, adding a decimal where it would otherwise round to 0% or 100%."""
    return f"{share:.1%}" if 0 < share < 0.005 or 0.995 <= share < 1 else f"{share:.0%}"


def _counted(count: int, *words: str) -> str:
    return counted(count, *words) if words else f"{count:,}"


def _inches(plot: str) -> float:
    """Return the width in inches at which a plot was drawn, given the plot as a PNG data URL."""
    return round(int.from_bytes(base64.b64decode(plot.partition(",")[2][:32])[_PNG_WIDTH_BYTES]) / PLOT_DPI, 2)


def _file_stem(plot: str) -> str:
    """Return the name of a plot's files without their suffix, given the result of `plot_url`."""
    return plot.partition("name=")[2].partition(";")[0]


_TEMPLATES = Environment(loader=PackageLoader("lookalike.report"), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters |= {
    "amount": amount,
    "percent": _percent,
    "counted": _counted,
    "inches": _inches,
    "file_stem": _file_stem,
}


@contextmanager
def style() -> Iterator[None]:
    settings = {
        "text.parse_math": False,  # Dollar signs in a label must not start a formula.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titley": 1.0,  # Otherwise every title is moved clear of ticks at the top, which is slow to check.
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
        figure.set_layout_engine("none")  # Keep the layout, which is slow to compute, for the next format.
    return plot_url(content.getvalue(), stem)


def unpublish(stem: Path) -> None:
    for suffix in _FORMATS:
        remove(stem.with_name(f"{stem.name}.{suffix}"))


def as_png(plot: Callable[[], Figure]) -> bytes:
    content = io.BytesIO()
    with style():
        plot().savefig(content, format="png", dpi=100)
    return content.getvalue()


class PlotLabels:
    """Turns users' names into plot labels that are wrapped, distinct from each other, and drawable in some font."""

    def __init__(self, names: Iterable[str], kind: str = "class") -> None:
        """Create the labels inside `style()` and before the figure, since this may add a font to the style."""
        self._names = sorted(set(names))
        self.stand_ins = {
            name: f"{kind} {number}" for number, name in enumerate(self._names, 1) if not _find_font_for(name)
        }
        """A replacement such as "class 3" for each name that no installed font can draw."""
        if key := [f"{stand_in} is {name}" for name, stand_in in self.stand_ins.items()]:
            warn(
                f"No installed font has the letters of some names, so the plots use replacements: {some_of(key)}. "
                "Installing the Noto fonts may help."
            )
        self._by_width: dict[int, dict[str, str]] = {}

    def __call__(self, name: str, width: int = 20) -> str:
        if width not in self._by_width:
            short = {full_name: _wrapped(full_name, width, _MOST_LABEL_LINES) for full_name in self._names}
            counts = Counter(short.values())
            whole = {
                full_name: _wrapped(full_name, width, None)
                for full_name, wrapped in short.items()
                if counts[wrapped] > 1
            }
            self._by_width[width] = short | whole | self.stand_ins
        return self._by_width[width][name]


def _wrapped(name: str, width: int, most_lines: int | None) -> str:
    lines = textwrap.wrap(name, width)
    if most_lines and len(lines) > most_lines:
        lines = [*lines[: most_lines - 1], f"…{name[1 - width :]}"]
    return "\n".join(lines)


def _find_font_for(name: str) -> bool:
    """Return whether an installed font can draw the name, and add that font to the plot style if it is needed."""
    lacking = frozenset(map(ord, "".join(name.split()))) - _letters(str(font_manager.findfont("DejaVu Sans")))
    if not lacking:
        return True
    for file in _installed_fonts():
        if lacking <= _letters(file):
            family = font_manager.ttfFontProperty(FT2Font(file)).name
            if family not in matplotlib.rcParams["font.family"]:
                font_manager.fontManager.addfont(file)  # Matplotlib's cached list may lack a new font.
                matplotlib.rcParams["font.family"] = [*matplotlib.rcParams["font.family"], family]
            return True
    return False


@cache
def _installed_fonts() -> list[str]:
    """Return the installed font files, regular styles first. Last-resort fonts draw only boxes, and are left out."""
    files = (file for file in font_manager.findSystemFonts() if "lastresort" not in Path(file).name.lower())
    return sorted(files, key=lambda file: (any(word in file.lower() for word in ("bold", "italic", "oblique")), file))


@cache
def _letters(file: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):
        if (font := FT2Font(file)).scalable:
            return frozenset(font.get_charmap())
    return frozenset()


def draw_image(axes: Axes, image: Image.Image, title: str) -> None:
    """Draw the image over the unit square, so that boxes given as fractions of its sides land in the right place."""
    axes.imshow(np.asarray(image), extent=(0, 1, 1, 0), aspect=image.height / image.width)
    axes.set_title(title, fontsize=10)
    axes.set_axis_off()


def draw_map(axes: Axes, image: Image.Image, shares: np.ndarray, box: Box, limit: float, title: str) -> AxesImage:
    """Draw a signed map (h, w) smoothly over the `box` of a grey copy of the image. `limit` gets the full colour."""
    left, top, right, bottom = box
    extent = left, right, bottom, top
    smooth: dict[str, Any] = {"interpolation": "spline16", "interpolation_stage": "data"}
    overlay = axes.imshow(shares, HEAT, vmin=-limit, vmax=limit, extent=extent, zorder=1, **smooth)
    draw_image(axes, image.convert("L").convert("RGB"), title)
    return overlay


def spread_over_cluster(size: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced ranks, from a cluster's most typical image to its least typical one.

    Showing only the most typical images would make the cluster look more uniform than it is.
    """
    return np.unique(np.linspace(0, size - 1, count).round().astype(int))
