"""Why files were left out, for outputs that hide names."""

from collections.abc import Mapping

_KINDS = (
    "damaged or truncated",
    "unsupported",
    "too large",
    "not found",
    "no such file",
    "permission denied",
    "no images in it",
    "no mask",
    "no usable mask",
)


def kind_of(reason: str, otherwise: str = "unreadable") -> str:
    """A reason may quote a path, a file's tags or a decoder, so only words of our own stand for it."""
    opening = "too large" if reason.endswith("megapixels") else reason
    return next((kind for kind in _KINDS if opening.startswith(kind)), otherwise)


def numbered(reasons: Mapping[str, str], otherwise: str = "unreadable") -> dict[str, str]:
    """File → reason, with neither of them naming anything."""
    return {f"file {number}": kind_of(reason, otherwise) for number, reason in enumerate(reasons.values(), 1)}
