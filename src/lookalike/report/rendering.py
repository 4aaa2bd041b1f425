"""HTML from templates, with every value escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(loader=PackageLoader("lookalike.report"), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters["percent"] = lambda value: f"{100 * value:.0f}%"


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)
