"""Reading a case into an array, so that users can see what a model is given."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lookalike.api.images import Images, as_one_case_input
from lookalike.data.cases import as_case_files, open_case
from lookalike.data.joining import FOLDER
from lookalike.data.settings import DataSettings
from lookalike.data.views import ViewSettings
from lookalike.errors import LookalikeError, Message
from lookalike.io.reader import UnreadableImage, reading
from lookalike.settings import parse_settings

_MOST_BYTES = 4 * 10**9


def read_case(
    item: Images, *, window: Sequence[float] | str | None = None, frames_per_second: float | None = None
) -> np.ndarray:
    """Read a series, a volume or a video as a model of cases reads it, in its own plane and order.

    Args:
        item: A file, a folder that holds the files of one case, or a list of files. A file may be given as its bytes.
        window: A centre and a width, such as `(40, 400)`, or up to three names such as `"brain,bone"`.
        frames_per_second: The rate at which frames are taken from a video.

    Returns:
        The slices or frames, as a uint8 array of shape (N, H, W, 3). Several volumes follow one another. An image that
        cannot be read is left out, with a warning.
    """
    checked_window = parse_settings(ViewSettings, {"window": window}).window
    settings = {"source": "", "frames_per_second": frames_per_second, "case": FOLDER, "whole_slides": True}
    kind = parse_settings(DataSettings, settings).case_kind
    case = open_case(as_case_files(as_one_case_input(item, "case", kind)))
    images, count = None, 0
    for part in case.parts:
        try:
            with reading(part.path):
                image = np.asarray(part.read(checked_window))
        except UnreadableImage as error:
            case.skipped[str(part.path.with_name(part.name))] = error.reason
            continue
        if images is None:
            images = _allocate((len(case.parts), *image.shape), case.stack.path)
        if image.shape != images.shape[1:]:
            problem = "The images of this case differ in size, so they do not fit into one array."
            raise LookalikeError(Message(f"{problem} Give the files of one series.", [case.stack.path]))
        images[count], count = image, count + 1
    if images is None:
        raise UnreadableImage(case.stack.path, next(iter(case.skipped.values())))
    case.warn_of_faults()
    return images[:count]


def _allocate(shape: tuple[int, ...], path: Path) -> np.ndarray:
    if (size := np.prod(shape, dtype=float)) > _MOST_BYTES:
        problem = f"This case would take {size / 1e9:.1f} GB as an array, and the limit is {_MOST_BYTES // 10**9} GB."
        raise LookalikeError(Message(f"{problem} Give fewer files, or a lower frames_per_second.", [path]))
    return np.empty(shape, np.uint8)
