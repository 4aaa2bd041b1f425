"""Images as people pass them in Python."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lookalike.data.cases import CaseInput, CaseKind
from lookalike.data.joining import as_case_input, cases_in
from lookalike.errors import LookalikeError
from lookalike.io.reader import AnyImage, HeldImage, held_image
from lookalike.io.tables import is_frame

Images = Any
"""A path, a file's bytes, a PIL image, an array or a tensor; or several, as a list or a batch."""
Concepts = Mapping[str, tuple[Images, float]]
"""By the name of a trait, some images that show it and how strongly a search should weigh it."""
_CHANNELS = (1, 3, 4)


def as_images(images: Images) -> list[AnyImage]:
    return [_as_image(one, f"image {number}") for number, one in enumerate(_each(images), 1)]


def as_case_inputs(items: Images, kind: CaseKind) -> list[CaseInput]:
    """A list within the list is one case."""
    return [_as_item(one, f"image {number}", kind) for number, one in enumerate(_each(items), 1)]


def as_queries(items: Images, kind: CaseKind) -> list[CaseInput]:
    """As `as_case_inputs`, but a folder may hold many cases."""
    found: list[CaseInput] = []
    for number, one in enumerate(_each(items), 1):
        holds_cases = kind.whole and isinstance(one, str | PathLike) and Path(one).expanduser().is_dir()
        found += cases_in(Path(one), kind) if holds_cases else [_as_item(one, f"image {number}", kind)]
    return found


def as_one_case_input(item: Images, name: str, kind: CaseKind) -> CaseInput:
    is_case = kind.whole and isinstance(item, list | tuple)
    return _as_item(item, name, kind) if is_case else as_case_input(as_image(item, name), kind)


def _as_item(item: Any, name: str, kind: CaseKind) -> CaseInput:
    is_case = isinstance(item, list | tuple) and all(not isinstance(one, list | tuple | int | float) for one in item)
    return as_case_input(as_images(item) if is_case else _as_image(item, name), kind)


def as_image(image: Images, name: str) -> AnyImage:
    if len(found := list(_each(image))) != 1:
        raise LookalikeError(f"The {name} must be one image, not {len(found)}.")
    return _as_image(found[0], name)


def _each(images: Images) -> Iterator[Any]:
    if is_frame(images):
        raise LookalikeError("A DataFrame is not a list of images. Give its column of paths.")
    if isinstance(images, np.ndarray) and images.dtype.kind in "OUS":
        yield from images.ravel() if images.shape[1:] in ((), (1,)) else [images]
    elif isinstance(images, np.ndarray) or _is_tensor(images):
        yield from images if images.ndim == 4 else [images]
    elif isinstance(images, str | bytes | bytearray | memoryview | Mapping) or hasattr(type(images), "read"):
        yield images
    else:
        yield from images if isinstance(images, Iterable) else [images]


def _is_tensor(value: object) -> bool:
    """This does not import PyTorch: a caller who has a tensor has imported it already."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _as_image(image: Any, name: str) -> AnyImage:
    if isinstance(image, str | PathLike):
        return Path(image).expanduser()
    if isinstance(image, bytes | bytearray | memoryview):
        return HeldImage(name, bytes(image))
    if isinstance(image, Image.Image):
        return held_image(name, image)
    if _is_tensor(image):
        image = image.detach().cpu()
        return _as_array((image.float() if image.is_floating_point() else image).numpy(), name, channels_first=True)
    if isinstance(image, np.ndarray) and image.dtype.kind in "buif":
        return _as_array(image, name, channels_first=False)
    raise LookalikeError(
        f"The {name} is a {type(image).__name__}. Give a path, a file's bytes, a PIL image, or an array or tensor "
        "of numbers."
    )


def _as_array(values: np.ndarray, name: str, channels_first: bool) -> HeldImage:
    """`channels_first` decides only if both ends could be the channels."""
    shape = values.shape
    values = (
        values[0] if values.ndim == 4 and len(values) == 1 else np.atleast_3d(values) if len(shape) == 2 else values
    )
    is_first, is_last = (values.ndim == 3 and values.shape[end] in _CHANNELS for end in (0, -1))
    if not (values.size and (is_first or is_last)):
        raise LookalikeError(
            f"The {name} has the shape {shape}. An image is (H, W), (H, W, C) or (C, H, W), with 1, 3 or 4 channels. "
            "Give several grey images, or the frames of a clip, as a list."
        )
    moves = is_first and len(shape) > 2 and (channels_first or not is_last)
    return HeldImage(name, np.moveaxis(values, 0, -1) if moves else values)
