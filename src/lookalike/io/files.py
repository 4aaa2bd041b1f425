"""Finding the image files under a folder, and what else lies there."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from lookalike.console import warn
from lookalike.errors import LookalikeError, Message
from lookalike.io.faults import stop_if_passing
from lookalike.io.formats import tiff
from lookalike.io.frames import is_slide
from lookalike.io.reader import DICOM_MARK_ENDS, IMAGE_SUFFIXES, VOLUME_SUFFIXES, is_dicom, opened
from lookalike.io.sidecars import MASK_ENDING as MASK_ENDING
from lookalike.io.sidecars import SIDE_FILE, known_by_name
from lookalike.io.sidecars import without_suffix as without_suffix
from lookalike.io.slides import SLIDE_SUFFIXES
from lookalike.storage.run_folder import MARKER

UNREAD_ADVICE = "If they are images, convert them to PNG, TIFF or DICOM. Volumes and slides need a folder of their own."
# These are no images anywhere. Every other file is named if it is not read.
_PAPERWORK = re.compile(
    r"(read_?me|licen[cs]e|copying|copyright|notice|citation|attribution|changelog|authors)([\W_].*)?|"
    r"version|lockfile|makefile|icon\r|(md5|sha\d+)sums?|"
    r".*\.(txt|md|rst|csv|tsv|xlsx?|xlsm|ods|parquet|jsonl?|geojson|xml|xmp|ya?ml|toml|ini|cfg|log|html?|css|js|"
    r"bib|cff|md5|sha\d+|db|url|lnk|py|ipynb|sh|r|m)",
    re.IGNORECASE,
)
# A paper or the download itself may lie at the top. Further down, or in numbers, these may hold the images.
_ENCLOSURE = re.compile(r".*\.(pdf|docx?|odt|rtf|pptx?|zip|tar|tar\.gz|tgz|7z|rar)", re.IGNORECASE)
_MOST_ENCLOSURES = 5
_PAPERWORK_FOLDER = re.compile(
    r"docs?|documentation|licen[cs]es?|meta(data)?|lists|splits|scripts|code|assets", re.IGNORECASE
)
_SLIDES_OF_PICTURES = (".vms", ".vmu")
_ORNAMENT_SUFFIXES = (".gif", ".ico", ".icns")
_FOLDER_ICON = re.compile(r"(favicon|folder|desktop|icon)\.ic(o|ns)", re.IGNORECASE)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"})


@dataclass(frozen=True)
class Found:
    """The files under a folder, in a stable order."""

    images: list[Path]
    side_files: dict[Path, str]
    """Masks and the like, each with its kind."""
    unread: list[Path]
    """Files of other types, without licences, tables and the like."""


def absolute(path: str | Path) -> Path:
    """Unlike `Path.resolve`, this keeps a symlink's own name."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def is_image(file: Path) -> bool:
    """By its suffix or, since DICOM files and slides may have any, by its first bytes."""
    if file.suffix.lower() in IMAGE_SUFFIXES or holds_many(file):
        return True
    if not file.is_file():
        return False
    try:
        with file.open("rb") as stream:
            start = stream.read(DICOM_MARK_ENDS)
    except OSError as error:
        stop_if_passing(error, file)
        return not file.suffix  # So that it is reported as unreadable.
    return is_dicom(start) or bool(re.match(tiff.SIGNATURE, start) and is_slide(file))


def holds_many(file: Path) -> bool:
    return file.name.lower().endswith((*VOLUME_SUFFIXES, *SLIDE_SUFFIXES))


def search(root: Path) -> Found:
    pictures: list[Path] = []
    others: list[Path] = []
    for file in walk(root):
        (pictures if is_image(file) else others).append(file)
    of_slides = {part for file in pictures if file.suffix.lower() in _SLIDES_OF_PICTURES for part in _parts_of(file)}
    pictures = [file for file in pictures if file not in of_slides] if of_slides else pictures
    if any(map(holds_many, pictures)) and not all(holds_many(file) or is_slide(file, True) for file in pictures):
        # Beside plain images, a volume is more often a mask or a source than a case.
        pictures, others = list(filterfalse(holds_many, pictures)), [*others, *filter(holds_many, pictures)]
    enclosures = [file for file in others if file.parent == root and _ENCLOSURE.fullmatch(file.name)]
    expected = enclosures if pictures and len(enclosures) <= _MOST_ENCLOSURES else []
    unread = [file for file in others if file not in expected and not _PAPERWORK.fullmatch(file.name)]
    side_files = known_by_name(pictures, root) | dict.fromkeys(_ornaments(pictures, root), SIDE_FILE)
    return Found([file for file in pictures if file not in side_files], side_files, unread)


def _parts_of(slide: Path) -> list[Path]:
    """A Hamamatsu slide is a text file that names JPEG files, among them the macro picture with the label."""
    if not slide.is_file():
        return []
    with opened(slide) as stream:
        lines = os.fsdecode(stream.read()).splitlines()
    return [slide.parent / line.partition("=")[2].strip() for line in lines if "=" in line]


def _ornaments(pictures: list[Path], root: Path) -> list[Path]:
    """A folder's icon; and icons and animations that lie among the paperwork, with the images elsewhere."""
    homes = {file.parent for file in pictures if file.suffix.lower() not in _ORNAMENT_SUFFIXES}

    def is_among_paperwork(folder: Path) -> bool:
        return folder not in homes and (folder == root or is_paperwork_folder(folder.relative_to(root).parts[0]))

    suspects = [file for file in pictures if file.suffix.lower() in _ORNAMENT_SUFFIXES]
    found = [file for file in suspects if _FOLDER_ICON.fullmatch(file.name) or is_among_paperwork(file.parent)]
    return found if 2 * len(found) < len(pictures) else []


def is_paperwork_folder(name: str) -> bool:
    return bool(_PAPERWORK_FOLDER.fullmatch(name))


def find_images(root: Path) -> list[Path]:
    return look_through(root).images


def look_through(root: Path) -> Found:
    """For looking images up. Where a folder's files are the data, `search` it, so that none goes unmentioned."""
    found = search(root)
    # Anything may lie around a table, whose rows are missed one by one. This only tells why many may be.
    if 10 * len(found.unread) > len(found.images):
        names = (file.name for file in found.unread)
        warn(Message(f"Passing over {len(found.unread):,} files of a type that cannot be read. {UNREAD_ADVICE}", names))
    return found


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
    for entry in (entry for entry in entries if not is_hidden(entry.name)):
        path = folder / entry.name
        # The listing tells a plain file, which saves asking the disk.
        if entry.is_file(follow_symlinks=False) or not path.is_dir():
            yield path
        elif not (path / MARKER).exists():
            yield from walk(path, (*above, real))
