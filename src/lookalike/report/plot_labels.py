"""Users' names as labels of a plot: wrapped, distinct from each other, and in a font that has their letters."""

import textwrap
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from lookalike.console import warn
from lookalike.errors import some_of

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
