"""The structures that masks outline, such as a liver and a tumour, and how a mask's regions are assigned to them.

An empty list of structures stands for one foreground without a name.
"""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from lookalike.errors import LookalikeError, some_of
from lookalike.io.masks import Regions, UnusableMask, value_as_text, value_from_text
from lookalike.settings import Settings

_MOST_STRUCTURES = 255
_WHITE = 255


class Structure(Settings):
    name: str
    values: tuple[int, ...] = ()
    """The values that mark the structure in a map of labels. It has none if it comes in files or segments by name."""

    @property
    def file_name(self) -> str:
        """The name without the characters that a file name cannot hold."""
        return re.sub(r"[^\w#+\- ]", "-", self.name)


def parse_structures(texts: Iterable[str]) -> list[Structure]:
    """Parse entries such as `liver`, `tumour=2`, `organ=1+2` and `cup=#ff0000`."""
    structures = []
    for text in texts:
        name, has_values, listed = (part.strip() for part in text.partition("="))
        try:
            values = tuple(value_from_text(value.strip()) for value in listed.split("+")) if has_values else ()
        except ValueError:
            values = (0,)
        if not name or min(values, default=1) < 1:
            raise LookalikeError(
                f"Cannot read the structure {text!r}. Give --structures names, each with its value in the masks if it "
                "has one, as in liver=1,tumour=2. The value 0 is the background."
            )
        structures.append(Structure(name=name, values=values))
    return _checked(structures)


def structures_listed_beside(folder: Path) -> list[Structure]:
    """Return the structures in a `dataset.json` of nnU-Net or the Decathlon that lies in or beside the folder."""
    for file in (folder / "dataset.json", folder.parent / "dataset.json"):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            labels = json.loads(file.read_bytes())["labels"].items()
            pairs = [
                (value, key) if isinstance(value, str) and key.isdecimal() else (key, value) for key, value in labels
            ]
            listed = [Structure(name=name, values=tuple(map(int, np.ravel(values)))) for name, values in pairs]
            return _checked(
                [structure for structure in listed if min(structure.values) > 0 and structure.name != "ignore"]
            )
    return []


def structures_found(keys_of_cases: Sequence[Collection[str | int]]) -> list[Structure]:
    """Return the structures in masks, given the names and values of the regions in each case's mask.

    Values are structures only if some mask has several. Otherwise 1 in one file and 255 in the next mean the same.
    """
    keys = {key for keys in keys_of_cases for key in keys}
    names = {key.casefold(): key for key in sorted(key for key in keys if isinstance(key, str))}
    has_several = any(sum(isinstance(key, int) for key in keys) > 1 for keys in keys_of_cases)
    values = sorted(key for key in keys if isinstance(key, int) and has_several)
    by_value = (Structure(name=value_as_text(value), values=(value,)) for value in values)
    return _checked([*(Structure(name=name) for name in names.values()), *by_value])


def check_regions(keys: Collection[str | int], structures: Sequence[Structure]) -> None:
    """Raise `UnusableMask` unless it is clear which structure each of a mask's regions shows."""
    unnamed = [key for key in keys if isinstance(key, int)]
    if not structures and len(keys) > 1:
        listing = some_of(map(key_as_text, keys))
        raise UnusableMask(
            f"its mask is not a mask of two values, since it marks {listing}. Choose among them with --structures"
        )
    if structures and unnamed and not any(s.values for s in structures) and (structures[1:] or unnamed[1:]):
        raise UnusableMask("its mask does not say which structure it shows. Give their values with --structures")
    if structures[1:] and unnamed == [_WHITE] and not any(_WHITE in structure.values for structure in structures):
        raise UnusableMask("its mask is white, which is the value of no structure")


def check_nothing_is_mistaken(keys: Collection[str | int], structures: Sequence[Structure]) -> None:
    """Raise `UnusableMask` if a mask lacks a structure, and has an unknown region that could be that structure."""
    shown = {key: structures_shown_by(key, keys, structures) for key in keys}
    found = {index for indices in shown.values() for index in indices}
    unknown = [key_as_text(key) for key, indices in shown.items() if not indices]
    if unknown and (lacking := [structure.name for index, structure in enumerate(structures) if index not in found]):
        raise UnusableMask(
            f"its mask marks {some_of(unknown)}, which the segmenter does not know, and lacks {some_of(lacking)}. "
            "If that is right, name the structures with --structures"
        )


def key_as_text(key: str | int) -> str:
    return key if isinstance(key, str) else value_as_text(key)


def masks_of(regions: Regions, structures: Sequence[Structure]) -> np.ndarray:
    """Return the mask of each structure as booleans (K, H, W). A structure that has no region is absent."""
    masks = np.zeros((len(structures) or 1, *regions.shape), bool)
    for key, region in regions.marked.items():
        masks[structures_shown_by(key, regions.marked, structures)] |= region
    return masks


def structures_shown_by(key: str | int, keys: Collection[str | int], structures: Sequence[Structure]) -> list[int]:
    """Return the indices of the structures that a region shows. `keys` has all regions of its mask.

    A binary mask may store a single structure's 1 as white. Beside other values, white is a structure of its own.
    """
    if not structures:
        return [0]
    if isinstance(key, str):
        return [n for n, s in enumerate(structures) if key.casefold() in (s.name.casefold(), s.file_name.casefold())]
    values = structures[0].values
    if len(structures) == 1 and (not values or (values == (1,) and list(keys) == [_WHITE])):
        return [0]
    return [index for index, structure in enumerate(structures) if key in structure.values]


def label_values(structures: Sequence[Structure]) -> list[int] | None:
    """Return each structure's value if all fit in one map of labels with 8 bits, and otherwise None."""
    values = [structure.values[0] for structure in structures if len(structure.values) == 1]
    return values if values and len(set(values)) == len(structures) and max(values) < 256 else None


def _checked(structures: list[Structure]) -> list[Structure]:
    if len(structures) > _MOST_STRUCTURES:
        raise LookalikeError(f"The masks mark {len(structures):,} structures. Choose some with --structures.")
    if len({structure.file_name.casefold() for structure in structures}) < len(structures):
        raise LookalikeError("Two structures have the same name. Give each its own name with --structures.")
    return structures
