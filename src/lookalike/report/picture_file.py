"""Check the path that a user gave for a picture, and write the picture there."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from lookalike.errors import LookalikeError
from lookalike.io.files import absolute
from lookalike.storage.atomic import atomic_path, refuse_existing
from lookalike.storage.run_folder import MARKER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def check_picture_target(
    out: Path, images: Iterable[Path], overwrite: bool, other_suffixes: tuple[str, ...] = ()
) -> None:
    if not out.name.lower().endswith(suffixes := (*_SUFFIXES, *other_suffixes)):
        raise LookalikeError(f"{out} must end in one of {', '.join(suffixes)}.")
    if out.exists() and any(image.exists() and out.samefile(image) for image in images):
        raise LookalikeError(f"{out} is one of the images. Give -o another name.")
    refuse_existing(out, overwrite)


def refuse_among_images(out: Path, source: str, pictures: str) -> None:
    """Raise an error if `out` lies inside the image folder, where written pictures would later be read as data.

    A path inside a run's folder is allowed, since a run is never read as data. `pictures` names the files in the
    message.
    """
    folder = absolute(out).resolve()
    if folder.is_relative_to(absolute(source).resolve()) and not any(
        (parent / MARKER).exists() for parent in folder.parents
    ):
        raise LookalikeError(
            f"{out} lies among the images, so its {pictures} would later be read as part of the data. Choose "
            "another -o."
        )


def write_picture(plot: Callable[[], "Figure"], out: Path) -> None:
    # Matplotlib is slow to import, and most searches draw nothing.
    from lookalike.report.drawing import style

    with style(), atomic_path(out) as temporary:
        plot().savefig(temporary, dpi=120)
