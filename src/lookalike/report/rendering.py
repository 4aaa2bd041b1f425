"""HTML from templates, with every value escaped."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from lookalike.data.images.pictures import as_jpeg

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
