"""Finding the image files under a folder, and telling them from sidecar files, paperwork and unreadable types."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from lookalike.console import warn
from lookalike.errors import LookalikeError, Message, counted
from lookalike.io.faults import stop_if_passing
from lookalike.io.formats import tiff
from lookalike.io.frames import is_slide
from lookalike.io.reader import DICOM_MARK_ENDS, IMAGE_SUFFIXES, VOLUME_SUFFIXES, is_dicom, opened
from lookalike.io.sidecars import MASK, SIDECAR_FILE, sidecars_by_name
from lookalike.io.sidecars import MASK_ENDING as MASK_ENDING
from lookalike.io.sidecars import without_suffix as without_suffix
from lookalike.io.slides import SLIDE_SUFFIXES
from lookalike.io.video import VIDEO_SUFFIXES
from lookalike.io.volume_files import data_file_of
from lookalike.io.volume_masks import volume_masks_among
from lookalike.storage.run_folder import MARKER

UNREAD_ADVICE = (
    "If they are images, convert them to PNG, TIFF or DICOM. Keep volumes and slides in a folder without other images."
)
# Files with these names are never images, and are ignored silently. Any other file that is not read is reported.
_PAPERWORK = re.compile(
    r"(read_?me|licen[cs]e|copying|copyright|notice|citation|attribution|changelog|authors)([\W_].*)?|"
    r"version|lockfile|makefile|icon\r|(md5|sha\d+)sums?|"
    r".*\.(txt|md|rst|csv|tsv|xlsx?|xlsm|ods|parquet|jsonl?|geojson|xml|xmp|ya?ml|toml|ini|cfg|log|html?|css|js|"
    r"bib|cff|md5|sha\d+|db|url|lnk|py|ipynb|sh|r|m)",
    re.IGNORECASE,
)
# A few documents and archives are normal in the top folder: a paper, or the download itself. In subfolders, or in large
# numbers, they may contain the images, so they are reported.
_DOCUMENT_OR_ARCHIVE = re.compile(r".*\.(pdf|docx?|odt|rtf|pptx?|zip|tar|tar\.gz|tgz|7z|rar)", re.IGNORECASE)
_MOST_DOCUMENTS_OR_ARCHIVES = 5
_PAPERWORK_FOLDER = re.compile(
    r"docs?|documentation|licen[cs]es?|meta(data)?|lists|splits|scripts|code|assets", re.IGNORECASE
)
_MULTI_FILE_SLIDE_SUFFIXES = (".vms", ".vmu")
_DECORATION_SUFFIXES = (".gif", ".ico", ".icns", *VIDEO_SUFFIXES)
_FOLDER_ICON = re.compile(r"(favicon|folder|desktop|icon)\.ic(o|ns)", re.IGNORECASE)
_SYSTEM_FOLDERS = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"})


@dataclass(frozen=True)
class Found:
    """The files under a folder, sorted into images, sidecar files and files of other types. The order is stable."""

    images: list[Path]
    sidecar_files: dict[Path, str]
    """The kind of each sidecar file, which is a mask, overlay or thumbnail that accompanies an image."""
    unread: list[Path]
    """The files of a type that cannot be read. Paperwork, such as licences and tables, is not listed."""


def absolute(path: str | Path) -> Path:
    """Return the normalised absolute path. Unlike `Path.resolve`, this does not follow symbolic links."""
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def is_image(file: Path) -> bool:
    """Return whether a file is an image, a video, a volume or a slide.

    The suffix decides if it is known. Otherwise the first bytes decide, since DICOM files and slides may have any
    suffix.
    """
    if file.suffix.lower() in IMAGE_SUFFIXES or is_video(file) or is_volume_or_slide(file):
        return True
    if not file.is_file():
        return False
    try:
        with file.open("rb") as stream:
            start = stream.read(DICOM_MARK_ENDS)
    except OSError as error:
        stop_if_passing(error, file)
        return not file.suffix  # A file without a suffix may be DICOM, and is later reported as unreadable.
    return is_dicom(start) or bool(re.match(tiff.SIGNATURE, start) and is_slide(file))


def is_video(file: Path) -> bool:
    return file.suffix.lower() in VIDEO_SUFFIXES


def is_volume_or_slide(file: Path) -> bool:
    """Return whether the file's suffix is that of a volume or a slide, each of which holds many images."""
    return file.name.lower().endswith((*VOLUME_SUFFIXES, *SLIDE_SUFFIXES))


def search(root: Path) -> Found:
    """List the files under a folder, sorted into images, sidecar files and files that cannot be read."""
    pictures: list[Path] = []
    others: list[Path] = []
    for file in walk(root):
        (pictures if is_image(file) else others).append(file)
    slide_parts = {
        part for file in pictures if file.suffix.lower() in _MULTI_FILE_SLIDE_SUFFIXES for part in _files_of_slide(file)
    }
    pictures = [file for file in pictures if file not in slide_parts] if slide_parts else pictures
    masks = dict.fromkeys(volume_masks_among(pictures, root), MASK)
    pictures = [file for file in pictures if file not in masks] if masks else pictures
    if any(map(is_volume_or_slide, pictures)) and not all(
        is_volume_or_slide(file) or is_video(file) or is_slide(file, True) for file in pictures
    ):
        # In a folder of plain images, a volume is more likely to be a mask or the images' source than a case.
        pictures, others = (
            list(filterfalse(is_volume_or_slide, pictures)),
            [*others, *filter(is_volume_or_slide, pictures)],
        )
    documents = [file for file in others if file.parent == root and _DOCUMENT_OR_ARCHIVE.fullmatch(file.name)]
    expected = documents if pictures and len(documents) <= _MOST_DOCUMENTS_OR_ARCHIVES else []
    voxel_files = set(filter(None, map(data_file_of, [*pictures, *masks]))) if others else set()
    unread = [
        file
        for file in others
        if file not in expected and file not in voxel_files and not _PAPERWORK.fullmatch(file.name)
    ]
    sidecar_files = masks | sidecars_by_name(pictures, root) | dict.fromkeys(_decorations(pictures, root), SIDECAR_FILE)
    return Found([file for file in pictures if file not in sidecar_files], sidecar_files, unread)


def _files_of_slide(slide: Path) -> list[Path]:
    """Return the files that a Hamamatsu VMS or VMU slide consists of.

    Such a slide is a text file that lists JPEG files. They include the macro picture, which shows the slide's label.
    """
    if not slide.is_file():
        return []
    with opened(slide) as stream:
        lines = os.fsdecode(stream.read()).splitlines()
    return [slide.parent / line.partition("=")[2].strip() for line in lines if "=" in line]


def _decorations(pictures: list[Path], root: Path) -> list[Path]:
    """Return the pictures that are not data: folder icons, and GIF files, icons or videos among the documentation.

    If those would be half of the pictures or more, they are taken for data, and the result is empty.
    """
    image_folders = {file.parent for file in pictures if file.suffix.lower() not in _DECORATION_SUFFIXES}

    def is_among_paperwork(folder: Path) -> bool:
        return folder not in image_folders and (
            folder == root or is_paperwork_folder(folder.relative_to(root).parts[0])
        )

    suspects = [file for file in pictures if file.suffix.lower() in _DECORATION_SUFFIXES]
    decorations = [file for file in suspects if _FOLDER_ICON.fullmatch(file.name) or is_among_paperwork(file.parent)]
    return decorations if 2 * len(decorations) < len(pictures) else []


def is_paperwork_folder(name: str) -> bool:
    return bool(_PAPERWORK_FOLDER.fullmatch(name))


def find_images(root: Path) -> list[Path]:
    return search_for_lookup(root).images


def search_for_lookup(root: Path) -> Found:
    """Search a folder in which a table's images are looked up, and warn only if many files cannot be read.

    If the folder itself is the data set, use `search` instead, and report every file that is not read.
    """
    contents = search(root)
    # Unrelated files are normal beside a table, and each row without an image is reported anyway. This warning only
    # explains why many rows may lack their images.
    if 10 * len(contents.unread) > len(contents.images):
        names = (file.name for file in contents.unread)
        warn(
            Message(
                f"Skipping {counted(len(contents.unread), 'file')} of a type that cannot be read. {UNREAD_ADVICE}",
                names,
            )
        )
    return contents


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FOLDERS


def walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files under a folder, sorted by name. Hidden entries and lookalike's run folders are skipped.

    A link to a folder is followed, unless it leads to an ancestor or to a folder that is walked anyway. `ancestors`
    holds the resolved paths of the folders above this folder, starting with the root.
    """
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    is_inside_root = (
        ancestors
        and real.is_relative_to(ancestors[0])
        and not any(map(is_hidden, real.relative_to(ancestors[0]).parts))
    )
    if is_inside_root and folder.is_symlink():
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise LookalikeError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    for entry in (entry for entry in entries if not is_hidden(entry.name)):
        path = folder / entry.name
        # The directory listing already says whether an entry is a regular file, which saves a system call.
        if entry.is_file(follow_symlinks=False) or not path.is_dir():
            yield path
        elif not (path / MARKER).exists():
            yield from walk(path, (*ancestors, real))
