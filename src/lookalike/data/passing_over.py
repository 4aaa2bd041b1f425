"""Accounting for every file that was found in a folder, and is not among its images."""

from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from lookalike.data.dataset import Dataset
from lookalike.data.images.files import UNREAD_ADVICE, Found
from lookalike.data.images.side_files import MASK, families, is_another_view, masks_in

T = TypeVar("T")

_UNREAD = "file of an unread type"
# A few pairs among many images arise by chance.
_LEAST_PAIRS, _LEAST_SHARE_OF_PAIRS = 3, 0.02


def pass_over(dataset: Dataset, searches: Collection[Found], root: Path) -> set[Path]:
    """Count and name what the searches left out. Returns those of their images that turn out to be masks."""

    def shown(file: Path) -> str:
        return str(file.relative_to(root)) if file.is_relative_to(root) else file.name

    images = list(dict.fromkeys(file for found in searches for file in found.images))
    masks: dict[Path, str] = {}
    doubtful: list[list[str]] = []
    for words, family in families(images).items():
        masks |= dict.fromkeys(masks_in(family), MASK)
        rest = [file for file in family if file not in masks]
        if len(rest) >= max(_LEAST_PAIRS, _LEAST_SHARE_OF_PAIRS * len(images)) and not is_another_view(words):
            doubtful.append([f"{shown(file)} beside {shown(family[file])}" for file in rest])

    side_files = {file: kind for found in searches for file, kind in found.side_files.items()}
    dataset.pass_over({shown(file): kind for file, kind in (side_files | masks).items()})
    if unread := list(dict.fromkeys(file for found in searches for file in found.unread)):
        dataset.passed_over[_UNREAD] += len(unread)
        dataset.warn(
            f"{len(unread):,} files are of a type that cannot be read, and are left out. {UNREAD_ADVICE}",
            map(shown, each_type_first(unread)),
        )
    if doubtful:
        dataset.warn(
            f"These data seem to hold two kinds of file, since {sum(map(len, doubtful)):,} are named after other "
            "images. All count as images. If they are masks or other side files, move them away, or list only the "
            "images in a table.",
            _in_turn(doubtful),
            limit=4,
        )
    return set(masks)


def each_type_first(files: list[Path]) -> list[Path]:
    """So that a short listing shows every type."""
    types: dict[str, list[Path]] = {}
    for file in files:
        types.setdefault(file.suffix.lower(), []).append(file)
    return _in_turn(list(types.values()))


def _in_turn(lists: list[list[T]]) -> list[T]:
    ranked = [(rank, item) for items in lists for rank, item in enumerate(items)]
    return [item for _, item in sorted(ranked, key=lambda pair: pair[0])]
