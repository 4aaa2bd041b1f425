"""Converts the images that Python users pass, such as paths, bytes, arrays and tensors, into inputs of the encoder."""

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
"""One image as a path, a file's bytes, a PIL image, an array or a tensor, or several images as a list or a batch."""
Concepts = Mapping[str, tuple[Images, float]]
"""Maps the name of a visual trait to example images and a strength from -1 to 1, by which a search weighs the trait."""
_CHANNELS = (1, 3, 4)
_ADVICE_ON_FRAMES = (
    " If its first axis counts frames or slices, pass `[list(array)]` to `embed`, `predict` or `search`, "
    "which then take them as one case. If it counts separate images, pass them as a list: `list(array)`."
)


def _as_images(images: Images) -> list[AnyImage]:
    return [_as_image(image, f"image {number}") for number, image in enumerate(_split_up(images), 1)]


def as_case_inputs(items: Images, kind: CaseKind) -> list[CaseInput]:
    """Convert one image or several into a list of cases. A list within the list becomes one case."""
    return [_as_case(item, f"image {number}", kind) for number, item in enumerate(_split_up(items), 1)]


def as_queries(items: Images, kind: CaseKind) -> list[CaseInput]:
    """Convert search queries as `as_case_inputs` does, except that a folder may hold many cases."""
    queries: list[CaseInput] = []
    for number, item in enumerate(_split_up(items), 1):
        holds_cases = kind.whole and isinstance(item, str | PathLike) and Path(item).expanduser().is_dir()
        queries += cases_in(Path(item), kind) if holds_cases else [_as_case(item, f"image {number}", kind)]
    return queries


def as_one_case_input(item: Images, name: str, kind: CaseKind) -> CaseInput:
    """Convert an argument that must be a single image or case. Error messages call the argument `name`."""
    is_case = kind.whole and isinstance(item, list | tuple)
    return _as_case(item, name, kind) if is_case else as_case_input(_as_one_image(item, name), kind)


def _as_case(item: Any, name: str, kind: CaseKind) -> CaseInput:
    is_case = isinstance(item, list | tuple) and all(
        not isinstance(member, list | tuple | int | float) for member in item
    )
    return as_case_input(_as_images(item) if is_case else _as_image(item, name), kind)


def _as_one_image(image: Images, name: str) -> AnyImage:
    if len(images := list(_split_up(image))) != 1:
        raise LookalikeError(f"The {name} must be one image, not {len(images)}.")
    return _as_image(images[0], name)


def _split_up(images: Images) -> Iterator[Any]:
    """Yield each image of a list, a column or a batch. Anything else is yielded whole, as one image."""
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
    """Return whether `value` is a tensor, without importing PyTorch. A caller with a tensor has imported it already."""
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
    """Convert an array into an image with its channels last.

    `channels_first` decides the layout only if both the first and the last axis could be the channels.
    """
    shape = values.shape
    values = (
        values[0] if values.ndim == 4 and len(values) == 1 else np.atleast_3d(values) if len(shape) == 2 else values
    )
    may_be_first, may_be_last = (values.ndim == 3 and values.shape[end] in _CHANNELS for end in (0, -1))
    if not (values.size and (may_be_first or may_be_last)):
        advice = _ADVICE_ON_FRAMES if values.size and values.ndim in (3, 4) else ""
        raise LookalikeError(
            f"The {name} has the shape {shape}, but an image must be (H, W), (H, W, C) or (C, H, W), "
            f"with 1, 3 or 4 channels.{advice}"
        )
    has_channels_first = may_be_first and len(shape) > 2 and (channels_first or not may_be_last)
    return HeldImage(name, np.moveaxis(values, 0, -1) if has_channels_first else values)
