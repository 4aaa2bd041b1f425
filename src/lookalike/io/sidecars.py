"""Masks and other files that lie beside the images, and are named after them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.io.reader import IMAGE_SUFFIXES, PICTURE_SUFFIXES, VOLUME_SUFFIXES, UnreadableImage, read_whole
from lookalike.io.slides import SLIDE_SUFFIXES

MASK, SIDE_FILE = "mask", "side file"
MASK_ENDING = re.compile(r"[_\-. ](mask|segmentation|seg|gt)([_\- ]?\d+)?$", re.IGNORECASE)
_MASK_FOLDER = re.compile(
    r"(.*[_\- ])?(masks?|gt|labels|annotations|segmentations?|ground[_\- ]?truths?)", re.IGNORECASE
)
# Words such as "lesion", "label" and "roi" are missing on purpose: they also name close-ups.
_MASK_WORD = re.compile(r"masks?|segmentations?|ground ?truths?")
_SIDE_WORD = re.compile(r"superpixels?|overlays?|thumb(nail)?s?")
_SIDE_FOLDER = re.compile(r"superpixels|overlays|thumbs|thumbnails?")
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
_MOSTLY, _ALIKE = 0.7, 0.5

_SUFFIXES = {*IMAGE_SUFFIXES, *VOLUME_SUFFIXES, *SLIDE_SUFFIXES}

Family = dict[Path, Path]
"""Files that are named after images in one way, each with its image."""


def without_suffix(name: str) -> str:
    """Only an image's suffix goes, since a DICOM file may be called 1.2.840.17."""
    stem, dot, suffix = (name[:-3] if name.lower().endswith(".nii.gz") else name).rpartition(".")
    return stem if stem and (dot + suffix).lower() in _SUFFIXES else name


def is_side_folder(name: str) -> bool:
    return bool(_MASK_FOLDER.fullmatch(name) or _SIDE_FOLDER.fullmatch(name.casefold()))


def known_by_name(files: list[Path], root: Path) -> dict[Path, str]:
    """Each mask or side file whose name says so, with its kind. Where the name may be chance, a sample is opened."""
    known = dict.fromkeys(_masks_among(files, root), MASK)
    files = [file for file in files if file not in known]
    # Pairing is slow, and most sets have none of these words.
    if any(word.search(file.stem.casefold()) for file in files for word in (_MASK_WORD, _SIDE_WORD)):
        for words, family in families(files).items():
            if words == "thumb":  # It may also be a radiograph of one.
                known |= {file: SIDE_FILE for file in family if _is_much_smaller(file, family[file])}
            elif _SIDE_WORD.fullmatch(words):
                known |= dict.fromkeys(family, SIDE_FILE)
            elif _MASK_WORD.fullmatch(words) and not _are_other_photographs(family):
                known |= dict.fromkeys(family, MASK)
    if folders := _folders_named(_SIDE_FOLDER, files, root):
        images = [file for file in files if file.parent not in folders]
        known |= dict.fromkeys(_paired_by_name(folders, images, files), SIDE_FILE)
    return known


def families(files: list[Path]) -> dict[str, Family]:
    """By what sets them apart from their images: the words added to the name, or else the folder, or the suffix."""
    folders = _by_folder(files)
    named: dict[str, dict[Path, Path]] = defaultdict(dict)
    for folder, own in folders.items():
        stems = list(map(_stem, own))
        for file, stem in zip(own, stems, strict=True):
            # Of two files that differ only in their suffix, the larger is the image.
            twin = named[stem].get(folder)
            if twin is None or _bytes(file) > _bytes(twin):
                named[stem][folder] = file
        for stem in stems:
            named[_IMAGE_WORD.sub("", stem)].setdefault(folder, named[stem][folder])
    homes: dict[Path, list[Path]] = defaultdict(list)
    for folder in sorted(folders):
        if place := _place_beside(folder):
            homes[place].append(folder)

    found: dict[str, Family] = defaultdict(dict)
    for folder, own in folders.items():
        beside = [] if _place_beside(folder) else [(home, name) for at, name in _places(folder) for home in homes[at]]
        for file in own:
            for words, image in _namesakes(file, folder, named, beside):
                if image and image != file:
                    found[words][file] = image
                    break
    return found


def is_another_view(words: str) -> bool:
    """Whether these words, added to an image's name, are the usual ones for a view or an augmented copy."""
    return all(map(_VIEW_WORD.fullmatch, words.split()))


def masks_in(family: Family) -> list[Path]:
    """The files much smaller than their images, if a sample of them has a few colours where the images have many."""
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
    """Those of `files` in these folders that have an image's very name, and are no class of photographs."""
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
    """Numbered files pair by chance, and a class may be called `mask` or `thumbs`."""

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
    """Whether a few tones cover most of it, as they do in a mask even after JPEG."""
    counts = sorted(picture.convert("L").histogram())
    return sum(counts[-_MOST_MASK_COLOURS:]) >= _MOSTLY * sum(counts)


def _are_alike(first: Image.Image, second: Image.Image) -> bool:
    """As an image and its thumbnail or overlay are."""
    a, b = (np.asarray(one.convert("L").resize((32, 32)), float) for one in (first, second))
    # Slopes, since any two photographs may be bright at the top.
    a, b = np.diff(a).ravel(), np.diff(b).ravel()
    return bool(a @ b >= _ALIKE * np.linalg.norm(a) * np.linalg.norm(b))


def _sample_of(files: list[Path]) -> list[Path]:
    return files[:: max(1, len(files) // _FILES_TO_OPEN)]


def _namesakes(
    file: Path, folder: Path, named: dict[str, dict[Path, Path]], beside: list[tuple[Path, str]]
) -> Iterator[tuple[str, Path | None]]:
    """The images that a file may be named after, the likeliest first. A number alone marks another image."""
    stem = _stem(file)
    cuts = [(stem[: gap.start()], stem[gap.end() :]) for gap in _WORD_BREAK.finditer(stem)]
    for base, added in [*reversed(cuts), *((end, start) for start, end in cuts)]:
        if base in named and (words := " ".join(re.findall(r"[^\W\d_]+", added))):
            for place in (folder, *(home for home, _ in beside)):
                yield words, named[base].get(place)
    for home, name in beside:
        yield f"{name.casefold()}/", named[stem].get(home)
    if (twin := named[stem][folder]).suffix != file.suffix:
        yield file.suffix.lower(), twin


def _places(folder: Path) -> Iterator[tuple[Path, str]]:
    """Its path with each of the last names blanked in turn, and that name. Folders side by side share a place."""
    parts = folder.parts
    for index in range(len(parts) - 1, max(0, len(parts) - 4), -1):
        yield Path(*parts[:index], "*", *parts[index + 1 :]), parts[index]


def _place_beside(folder: Path) -> Path | None:
    """Only beside a folder such as `images` does the same name mean a pair: any two classes may each have a 1.png."""
    return next((place for place, name in _places(folder) if _IMAGE_FOLDER.fullmatch(name)), None)


def _by_folder(files: list[Path]) -> dict[Path, list[Path]]:
    folders = defaultdict(list)
    for file in files:
        folders[file.parent].append(file)
    return folders


def _is_much_smaller(file: Path, image: Path) -> bool:
    return 2 * _bytes(file) < _bytes(image)


def _bytes(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0  # It is reported when it is read.


def _stem(file: Path) -> str:
    return without_suffix(file.name).casefold()


def _folders_named(pattern: re.Pattern[str], files: list[Path], root: Path) -> set[Path]:
    return {
        folder
        for folder in {file.parent for file in files}
        if any(pattern.fullmatch(part.casefold()) for part in folder.relative_to(root).parts)
    }


def _masks_among(files: list[Path], root: Path) -> set[Path]:
    """A name alone is no proof (`with_mask.jpg` may be a portrait): some file of its folder must pair with an image."""
    mask_folders = _folders_named(_MASK_FOLDER, files, root)
    marked = {file for file in files if MASK_ENDING.search(_stem(file))}
    suspects = marked.union(file for file in files if mask_folders and file.parent in mask_folders)
    images = [file for file in files if file not in suspects]
    image_stems = set(map(_stem, images)) if marked else set()
    proven = {file.parent for file in marked if MASK_ENDING.sub("", _stem(file)) in image_stems}
    proven |= {file.parent for file in _paired_by_name(mask_folders - proven, images, files)}
    plain = {file for file in files if _stem(file) in ("mask", "segmentation") and len(files) > 1}
    return plain | {file for file in suspects if file.parent in proven}
