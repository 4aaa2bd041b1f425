"""Telling the masks that lie beside volumes from the volumes themselves.

A name such as `seg` or `tumour` only makes a file a suspect, since a class may have that name too. Its values decide.
"""

import re
from collections import defaultdict
from pathlib import Path

from lookalike.io.reader import UnreadableImage
from lookalike.io.volume_files import is_volume_file, read_volumes

_MASK_WORD = re.compile(r"(?<![a-z])(mask|[ad]?seg|label|gt(?![a-z])|ground.?truth|annotation|[rv]oi(?![a-z])|contour)")
_FINDING_WORD = re.compile(r"lesion|tumou?r|nodule|gtv")
# A compressed mask is at least this many times smaller than its volume.
_SMALLER_BY, _FILES_TO_OPEN = 5, 3


def has_mask_word(name: str) -> bool:
    return bool(_MASK_WORD.search(name.casefold()))


def volume_masks_among(files: list[Path], root: Path) -> list[Path]:
    """Return the NIfTI, NRRD and MetaImage files that are masks of other `files`.

    Files that are suspect for the same reason form a family, of which only a few are opened if those agree.
    """
    volumes, largest = list(filter(is_volume_file, files)), defaultdict[Path, int](int)
    sizes = {file: file.stat().st_size if file.is_file() else 0 for file in volumes}
    for file, size in sizes.items():
        largest[file.parent] = max(largest[file.parent], size)
    families, others = defaultdict[object, list[Path]](list), list[Path]()
    for file in volumes:
        names = file.name.casefold(), file.parent.relative_to(root).as_posix().casefold()
        words = tuple(tuple(word.findall(name)) for word in (_MASK_WORD, _FINDING_WORD) for name in names)
        is_small = _SMALLER_BY * sizes[file] < largest[file.parent]
        (families[words, is_small] if any(words) or is_small else others).append(file)
    masks = [file for family in families.values() for file in _label_maps_in(family)]
    if masks and len(volumes) == len(files) and all(map(_is_label_map, _sample(others or volumes))):
        # The data are shapes themselves, so only the name can tell a mask from them.
        masks = [file for file in masks if has_mask_word(file.relative_to(root).as_posix())]
    return masks if len(masks) < len(files) else []


def _label_maps_in(family: list[Path]) -> list[Path]:
    verdicts = set(map(_is_label_map, _sample(family)))
    return list(filter(_is_label_map, family)) if len(verdicts) > 1 else family if True in verdicts else []


def _sample(files: list[Path]) -> list[Path]:
    """Return a few files from the start, the middle and the end, with two neighbours, since kinds may alternate."""
    return list(dict.fromkeys([*files[:2], *files[:: max(1, len(files) // _FILES_TO_OPEN)], *files[-1:]]))


def _is_label_map(file: Path) -> bool:
    try:
        return read_volumes(file)[0][0].is_label_map()
    except UnreadableImage:
        return False  # The damage is reported when the file is read as a case.
