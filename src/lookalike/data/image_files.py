"""Finding the image files under a folder, without their masks."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from lookalike.console import note, warn
from lookalike.data.images import IMAGE_SUFFIXES
from lookalike.errors import LookalikeError, some_of
from lookalike.storage.run_folder import MARKER

MASK_ENDING = re.compile(r"[_\-. ](mask|segmentation|seg|gt)([_\- ]?\d+)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(
    r"(.*[_\- ])?(masks?|gt|labels|annotations|segmentations?|ground[_\- ]?truths?)", re.IGNORECASE
)
_UNSUPPORTED_SUFFIXES = frozenset({".dcm", ".dicom", ".gif", ".heic", ".nii", ".jp2", ".svs"})


def absolute(path: str | Path) -> Path:
    """Unlike `Path.resolve`, this keeps a symlink's own name."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def find_images(root: Path) -> list[Path]:
    """All images under `root`, in a stable order."""
    files = list(walk(root))
    if unsupported := [file.name for file in files if file.suffix.lower() in _UNSUPPORTED_SUFFIXES]:
        warn(f"Passing over files in a format that cannot be read: {some_of(unsupported)}. Convert them to PNG.")
    files = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    masks = _masks_among(files, root)
    if masks:
        note(f"Passing over {len(masks):,} masks, such as {min(masks).relative_to(root)}.")
    return [file for file in files if file not in masks]


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise LookalikeError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if not path.is_dir():
            yield path
        elif not (path / MARKER).exists():
            yield from walk(path, ancestors | {real})


def _masks_among(files: list[Path], root: Path) -> set[Path]:
    """A name alone is no proof (`with_mask.jpg` may be a portrait): some file of its folder must pair with an image."""
    mask_folders = {
        folder
        for folder in {file.parent for file in files}
        if any(_MASK_FOLDER.fullmatch(part) for part in folder.relative_to(root).parts)
    }
    suspects = {file for file in files if file.parent in mask_folders or MASK_ENDING.search(file.stem)}
    image_stems = {file.stem.casefold() for file in files if file not in suspects}
    proven = {file.parent for file in suspects if MASK_ENDING.sub("", file.stem).casefold() in image_stems}
    return {file for file in suspects if file.parent in proven}
