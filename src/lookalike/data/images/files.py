"""Finding the image files under a folder, without their masks."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from lookalike.console import note, warn
from lookalike.data.images.reader import DICOM_MARK_ENDS, IMAGE_SUFFIXES, is_dicom
from lookalike.errors import LookalikeError, some_of
from lookalike.storage.run_folder import MARKER

MASK_ENDING = re.compile(r"[_\-. ](mask|segmentation|seg|gt)([_\- ]?\d+)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(
    r"(.*[_\- ])?(masks?|gt|labels|annotations|segmentations?|ground[_\- ]?truths?)", re.IGNORECASE
)
_UNSUPPORTED_SUFFIXES = (".gif", ".heic", ".avif", ".nii", ".nii.gz", ".jp2", ".svs", ".mha", ".nrrd")
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"})


def absolute(path: str | Path) -> Path:
    """Unlike `Path.resolve`, this keeps a symlink's own name."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def without_suffix(name: str) -> str:
    """Only an image's suffix goes, since a DICOM file may be called 1.2.840.17."""
    stem, dot, suffix = name.rpartition(".")
    return stem if stem and (dot + suffix).lower() in IMAGE_SUFFIXES else name


def is_image(file: Path) -> bool:
    """By its suffix or, since DICOM files often have none, by its first bytes."""
    if file.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if not file.is_file():
        return False
    try:
        with file.open("rb") as opened:
            return is_dicom(opened.read(DICOM_MARK_ENDS))
    except OSError:
        return not file.suffix  # So that it is reported as unreadable.


def find_images(root: Path, quiet: bool = False) -> list[Path]:
    """All images under `root`, in a stable order."""
    files = list(walk(root))
    if not quiet and (others := [file.name for file in files if file.name.lower().endswith(_UNSUPPORTED_SUFFIXES)]):
        warn(f"Passing over files in a format that cannot be read: {some_of(others)}. Convert them to PNG.")
    files = list(filter(is_image, files))
    masks = _masks_among(files, root)
    if masks and not quiet:
        note(f"Passing over {len(masks):,} masks, such as {min(masks).relative_to(root)}.")
    return [file for file in files if file not in masks]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A link to a folder is followed, unless it leads back up, or to a folder that is walked anyway."""
    real = folder.resolve()
    if any(one.is_relative_to(real) for one in above):
        return
    inside = above and real.is_relative_to(above[0]) and not any(map(is_hidden, real.relative_to(above[0]).parts))
    if inside and folder.is_symlink():
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise LookalikeError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    for path in (folder / entry.name for entry in entries if not is_hidden(entry.name)):
        if not path.is_dir():
            yield path
        elif not (path / MARKER).exists():
            yield from walk(path, (*above, real))


def _masks_among(files: list[Path], root: Path) -> set[Path]:
    """A name alone is no proof (`with_mask.jpg` may be a portrait): some file of its folder must pair with an image."""
    mask_folders = {
        folder
        for folder in {file.parent for file in files}
        if any(_MASK_FOLDER.fullmatch(part) for part in folder.relative_to(root).parts)
    }
    suspects = {file for file in files if file.parent in mask_folders or MASK_ENDING.search(file.stem)}
    image_stems = {without_suffix(file.name).casefold() for file in files if file not in suspects}
    proven = {file.parent for file in suspects if MASK_ENDING.sub("", file.stem).casefold() in image_stems}
    plain = {file for file in files if file.stem.casefold() in ("mask", "segmentation") and len(files) > 1}
    return plain | {file for file in suspects if file.parent in proven}
