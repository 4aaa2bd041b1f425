"""Recognising sidecar files: masks, overlays and thumbnails that lie beside the images and are named after them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.io.reader import IMAGE_SUFFIXES, PICTURE_SUFFIXES, VOLUME_SUFFIXES, UnreadableImage, read_whole
from lookalike.io.slides import SLIDE_SUFFIXES
from lookalike.io.video import VIDEO_SUFFIXES

MASK, SIDECAR_FILE = "mask", "side file"
MASK_ENDING = re.compile(r"[_\-. ](mask|segmentation|seg|gt)([_\- ]?\d+)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(
    r"(.*[_\- ])?(masks?|gt|labels|annotations|segmentations?|ground[_\- ]?truths?)(tr|ts)?", re.IGNORECASE
)
# Words such as "lesion", "label" and "roi" are missing on purpose: they also name close-ups.
_MASK_WORD = re.compile(r"masks?|segmentations?|ground ?truths?")
_SIDECAR_WORD = re.compile(r"superpixels?|overlays?|thumb(nail)?s?")
_SIDECAR_FOLDER = re.compile(r"superpixels|overlays|thumbs|thumbnails?")
_IMAGE_FOLDER = re.compile(r"(.*[_\- ]|jpeg|png)?(images?|imgs?)(tr|ts)?", re.IGNORECASE)
_IMAGE_WORD = re.compile(r"^(image|img)[_\-. ]?|[_\-. ](image|img)$")
_VIEW_WORD = re.compile(
    r"[a-z]|left|right|od|os|ap|pa|cc|mlo|lat(eral)?|front(al)?|back|side|top|oblique|axial|coronal|sagittal|view|"
    r"pre|post|before|after|copy|aug\w*|[hv]?flip\w*|rot\w*|mirror\w*|crop\w*|zoom\w*|shift\w*|blur\w*|nois[ey]|"
    r"bright\w*|contrast|horizontal|vertical|lr|ud|frame|slice|tile|patch"
)
_WORD_BREAK = re.compile(r"[_\-. ]+|(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d)")
_NUMBERED = re.compile(r"((images?|img|im|pic|photo|frame)[_\-. ]?)?\(?\d+\)?")
_MOST_MASK_COLOURS, _FILES_TO_OPEN = 8, 5
_LEAST_FLAT_SHARE, _LEAST_CORRELATION = 0.7, 0.5

_SUFFIXES = {*IMAGE_SUFFIXES, *VOLUME_SUFFIXES, *SLIDE_SUFFIXES, *VIDEO_SUFFIXES}

Family = dict[Path, Path]
"""Maps files to the images that they are named after. All follow one naming rule, such as adding `_mask`."""


def without_suffix(name: str) -> str:
    """Remove an image format's suffix from a file name. Other endings stay, since a DICOM file may be called
    1.2.840.17."""
    stem, dot, suffix = (name[:-3] if name.lower().endswith(".nii.gz") else name).rpartition(".")
    return stem if stem and (dot + suffix).lower() in _SUFFIXES else name


def is_sidecar_folder(name: str) -> bool:
    """Return whether a folder's name suggests that it holds masks, overlays or thumbnails."""
    return bool(_MASK_FOLDER.fullmatch(name) or _SIDECAR_FOLDER.fullmatch(name.casefold()))


def sidecars_by_name(files: list[Path], root: Path) -> dict[Path, str]:
    """Return the files whose names mark them as masks or other sidecar files, each with its kind.

    If the names could match by coincidence, a few of the files are opened to check.
    """
    known = dict.fromkeys(_masks_among(files, root), MASK)
    files = [file for file in files if file not in known]
    # Pairing files with images is slow, and most data sets have none of these words in their file names.
    if any(word.search(file.stem.casefold()) for file in files for word in (_MASK_WORD, _SIDECAR_WORD)):
        for words, family in families(files).items():
            if words == "thumb":  # The file may also be a radiograph of a thumb.
                known |= {file: SIDECAR_FILE for file in family if _is_much_smaller(file, family[file])}
            elif _SIDECAR_WORD.fullmatch(words):
                known |= dict.fromkeys(family, SIDECAR_FILE)
            elif _MASK_WORD.fullmatch(words) and not _are_other_photographs(family):
                known |= dict.fromkeys(family, MASK)
    if folders := _folders_named(_SIDECAR_FOLDER, files, root):
        images = [file for file in files if file.parent not in folders]
        known |= dict.fromkeys(_paired_by_name(folders, images, files), SIDECAR_FILE)
    return known


def families(files: list[Path]) -> dict[str, Family]:
    """Find the files that are named after other images, and group them by their naming rule.

    The key of a group is the words added to the image's name (`mask`), or else the files' folder (`masks/`), or else
    their suffix (`.png`).
    """
    folders = _by_folder(files)
    files_by_stem: dict[str, dict[Path, Path]] = defaultdict(dict)
    for folder, folder_files in folders.items():
        stems = list(map(_stem, folder_files))
        for file, stem in zip(folder_files, stems, strict=True):
            # Of two files that differ only in their suffix, the larger is the image.
            twin = files_by_stem[stem].get(folder)
            if twin is None or _file_size(file) > _file_size(twin):
                files_by_stem[stem][folder] = file
        for stem in stems:
            files_by_stem[_IMAGE_WORD.sub("", stem)].setdefault(folder, files_by_stem[stem][folder])
    image_folders: dict[Path, list[Path]] = defaultdict(list)
    for folder in sorted(folders):
        if pattern := _image_folder_pattern(folder):
            image_folders[pattern].append(folder)

    by_rule: dict[str, Family] = defaultdict(dict)
    for folder, folder_files in folders.items():
        beside = (
            []
            if _image_folder_pattern(folder)
            else [
                (image_folder, name)
                for sibling_pattern, name in _sibling_patterns(folder)
                for image_folder in image_folders[sibling_pattern]
            ]
        )
        for file in folder_files:
            for words, image in _namesakes(file, folder, files_by_stem, beside):
                if image and image != file:
                    by_rule[words][file] = image
                    break
    return by_rule


def is_another_view(words: str) -> bool:
    """Return whether these words, added to an image's name, usually mean another view or an augmented copy."""
    return all(map(_VIEW_WORD.fullmatch, words.split()))


def masks_in(family: Family) -> list[Path]:
    """Return the files of a family that appear to be masks.

    These are the files that are much smaller than their images, provided that each file in a sample has few colours
    while its image has many.
    """
    pictures = (file for file in family if file.suffix.lower() in PICTURE_SUFFIXES)
    small = [file for file in pictures if _is_much_smaller(file, family[file])]
    try:
        return small if all(_is_mask_of(file, family[file]) for file in _sample_of(small)) else []
    except UnreadableImage:
        return []


def _is_mask_of(file: Path, image: Path) -> bool:
    mask = read_whole(file, None)
    if mask.getcolors(_MOST_MASK_COLOURS) is None:
        return False
    picture = read_whole(image, None)
    return picture.size == mask.size and picture.getcolors(_MOST_MASK_COLOURS) is None


def _paired_by_name(folders: set[Path], images: list[Path], files: list[Path]) -> list[Path]:
    """Return the files in `folders` that have the same name as one of `images`, apart from the suffix.

    Folders whose files turn out to be unrelated photographs are left out.
    """
    if not folders:
        return []
    named = {_stem(file): file for file in images}
    beside = {(file.parent.parent, _stem(file)): file for file in images}
    by_folder_name: dict[str, Family] = defaultdict(dict)
    for file in files:
        if file.parent in folders and (stem := _stem(file)) in named:
            by_folder_name[file.parent.name][file] = beside.get((file.parent.parent, stem), named[stem])
    return [file for family in by_folder_name.values() if not _are_other_photographs(family) for file in family]


def _are_other_photographs(family: Family) -> bool:
    """Return whether a family's files are unrelated photographs that only happen to share names with the images.

    Numbered files pair up by chance, and a class may be called `mask` or `thumbs`.
    """

    def is_other(file: Path) -> bool:
        image = family[file]
        in_classes = file.parent.parent == image.parent.parent and not _IMAGE_FOLDER.fullmatch(image.parent.name)
        if not (in_classes and _NUMBERED.fullmatch(_stem(image))):
            return False
        try:
            picture = read_whole(file, None)
            return not _is_drawn(picture) and not _are_alike(picture, read_whole(image, None))
        except UnreadableImage:
            return False

    sample = _sample_of(list(family))
    return 2 * sum(map(is_other, sample)) > len(sample)


def _is_drawn(picture: Image.Image) -> bool:
    """Return whether a few grey levels cover most of the picture, as they do in a mask even after JPEG compression."""
    counts = sorted(picture.convert("L").histogram())
    return sum(counts[-_MOST_MASK_COLOURS:]) >= _LEAST_FLAT_SHARE * sum(counts)


def _are_alike(first: Image.Image, second: Image.Image) -> bool:
    """Return whether two pictures show the same scene, as an image and its thumbnail or overlay do."""
    a, b = (np.asarray(picture.convert("L").resize((32, 32)), float) for picture in (first, second))
    # Compare gradients and not brightness, since any two photographs may both be bright at the top.
    a, b = np.diff(a).ravel(), np.diff(b).ravel()
    return bool(a @ b >= _LEAST_CORRELATION * np.linalg.norm(a) * np.linalg.norm(b))


def _sample_of(files: list[Path]) -> list[Path]:
    return files[:: max(1, len(files) // _FILES_TO_OPEN)]


def _namesakes(
    file: Path, folder: Path, files_by_stem: dict[str, dict[Path, Path]], beside: list[tuple[Path, str]]
) -> Iterator[tuple[str, Path | None]]:
    """Yield each naming rule that the file could follow, with the image that it would be named after, or None.

    The likeliest candidates come first. A name that only adds a number is a separate image, and gives no candidate.
    """
    stem = _stem(file)
    cuts = [(stem[: gap.start()], stem[gap.end() :]) for gap in _WORD_BREAK.finditer(stem)]
    for base, added in [*reversed(cuts), *((end, start) for start, end in cuts)]:
        if base in files_by_stem and (words := " ".join(re.findall(r"[^\W\d_]+", added))):
            for place in (folder, *(image_folder for image_folder, _ in beside)):
                yield words, files_by_stem[base].get(place)
    for image_folder, name in beside:
        yield f"{name.casefold()}/", files_by_stem[stem].get(image_folder)
    if (twin := files_by_stem[stem][folder]).suffix != file.suffix:
        yield file.suffix.lower(), twin


def _sibling_patterns(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield the folder's path with each of its last three names replaced by `*` in turn, and the replaced name.

    Parallel folders, such as `images/train` and `masks/train`, have a pattern in common.
    """
    parts = folder.parts
    for index in range(len(parts) - 1, max(0, len(parts) - 4), -1):
        yield Path(*parts[:index], "*", *parts[index + 1 :]), parts[index]


def _image_folder_pattern(folder: Path) -> Path | None:
    """If the folder's path has a name such as `images`, return the path with that name replaced by `*`, or else None.

    Equal file names mean a pair only beside such a folder, because any two class folders may each have a `1.png`.
    """
    return next((pattern for pattern, name in _sibling_patterns(folder) if _IMAGE_FOLDER.fullmatch(name)), None)


def _by_folder(files: list[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return folders


def _is_much_smaller(file: Path, image: Path) -> bool:
    return 2 * _file_size(file) < _file_size(image)


def _file_size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0  # The error is reported later, when the file is read.


def _stem(file: Path) -> str:
    return without_suffix(file.name).casefold()


def _folders_named(pattern: re.Pattern[str], files: list[Path], root: Path) -> set[Path]:
    return {
        folder
        for folder in {file.parent for file in files}
        if any(pattern.fullmatch(part.casefold()) for part in folder.relative_to(root).parts)
    }


def _masks_among(files: list[Path], root: Path) -> set[Path]:
    """Return the files that are masks according to their names or their folders' names.

    A name alone is no proof, since `with_mask.jpg` may be a portrait. At least one file in the same folder must also
    pair with an image.
    """
    mask_folders = _folders_named(_MASK_FOLDER, files, root)
    marked = {file for file in files if MASK_ENDING.search(_stem(file))}
    suspects = marked.union(file for file in files if mask_folders and file.parent in mask_folders)
    images = [file for file in files if file not in suspects]
    image_stems = set(map(_stem, images)) if marked else set()
    proven = {file.parent for file in marked if MASK_ENDING.sub("", _stem(file)) in image_stems}
    proven |= {file.parent for file in _paired_by_name(mask_folders - proven, images, files)}
    plain = {file for file in files if _stem(file) in ("mask", "segmentation") and len(files) > 1}
    return plain | {file for file in suspects if file.parent in proven}
