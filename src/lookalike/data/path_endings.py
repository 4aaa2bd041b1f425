"""Paths as another machine wrote them, of which only the ends can be compared with ours."""

from collections.abc import Sequence


def names_in(path: str) -> list[str]:
    """Its folders and its file, with either kind of slash between them."""
    return [name for name in path.replace("\\", "/").split("/") if name not in ("", ".")]


def endings_of(names: Sequence[str]) -> list[str]:
    """The longest first: `a` and `b` give `a/b` and `b`."""
    return ["/".join(names[start:]) for start in range(len(names))]
