"""A picture that a command writes where the user says."""

from collections.abc import Iterable
from pathlib import Path

from lookalike.errors import LookalikeError
from lookalike.storage.atomic import refuse_existing

_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def check_picture_target(out: Path, images: Iterable[Path], overwrite: bool) -> None:
    if out.suffix.lower() not in _SUFFIXES:
        raise LookalikeError(f"{out} must end in one of {', '.join(_SUFFIXES)}.")
    if out.exists() and any(image.exists() and out.samefile(image) for image in images):
        raise LookalikeError(f"{out} is one of the images. Give -o another name.")
    refuse_existing(out, overwrite)
