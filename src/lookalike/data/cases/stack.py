"""What a case is made of, without reading any of it."""

import hashlib
import json
import os
from dataclasses import astuple, dataclass
from pathlib import Path

from lookalike.data.images.files import absolute
from lookalike.data.images.held import AnyImage, HeldImage
from lookalike.data.images.pictures import digest_of, held_digest, stamp
from lookalike.data.images.slides import Tiling
from lookalike.settings import Settings

OWN_FILE = '{"files": ["."]}'
"""The `text` of a case that is one file."""


class CaseKind(Settings):
    """How a model's data were joined and cut, so that new images are treated alike."""

    by: str | None = None
    """A column, `folder` or `series`."""
    tile_size: int | None = None
    microns_per_pixel: float | None = None
    whole: bool = False
    """Whether it learned cases of many images."""

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile_size or Tiling.size, self.microns_per_pixel or Tiling.microns)

    @property
    def asks_for_tiles(self) -> bool:
        return bool(self.tile_size or self.microns_per_pixel)


@dataclass(frozen=True)
class CaseFiles:
    path: Path
    """By which the case is known: its folder, or its first file."""
    members: tuple[AnyImage, ...]
    tiling: Tiling | None = None
    """Given if slides are among the members."""
    every_frame: bool = False
    """Whether each frame of a multi-frame file is read as a single image would be. Without it, DICOM frames are read
    as a series, and any other file gives its first frame, as in the cases that release 0.2.0 stored."""

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def text(self) -> str:
        """As a split and a gallery store it. The paths are relative, so that they move with the case."""
        files = [Path(os.path.relpath(str(member), self.path)).as_posix() for member in self.members]
        tiling = {"tiling": astuple(self.tiling)} if self.tiling else {}
        return json.dumps({"files": files} | tiling | ({"every_frame": True} if self.every_frame else {}))

    @property
    def is_clip(self) -> bool:
        """Whether it is one multi-frame file, which may stand among single images."""
        return self.every_frame and len(self.members) == 1

    def stamp(self) -> list[int]:
        """Changes whenever a file may have. Empty if none is there."""
        stamps = [stamp(member) for member in self.members if isinstance(member, Path)]
        return list(hashlib.sha256(repr((self.text, stamps)).encode()).digest()[:16]) if any(stamps) else []

    def digest(self) -> str:
        """Of the members' contents, whatever their names and order. A file that cannot be opened counts for nothing."""
        files = [member for member in self.members if isinstance(member, Path) and stamp(member)]
        digests = sorted(
            [*map(digest_of, files), *(held_digest(one) for one in self.members if isinstance(one, HeldImage))]
        )
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()[:32]


CaseInput = AnyImage | CaseFiles
"""What gets one embedding."""


def case_input_of(path: Path, text: str) -> Path | CaseFiles:
    """`text` is that of a stack, or empty for a single image."""
    if not text:
        return path
    stored = json.loads(text)
    members = tuple(absolute(path / file) for file in stored["files"])
    return CaseFiles(
        path, members, Tiling(*stored["tiling"]) if "tiling" in stored else None, stored.get("every_frame", False)
    )


def as_case_files(item: CaseInput) -> CaseFiles:
    """An image is a case of one."""
    if isinstance(item, CaseFiles):
        return item
    return (
        CaseFiles(absolute(item), (absolute(item),)) if isinstance(item, Path) else CaseFiles(Path(item.name), (item,))
    )


def files_of(item: CaseInput) -> list[Path]:
    return [member for member in as_case_files(item).members if isinstance(member, Path)]


def stamp_of(item: Path | CaseFiles) -> list[int]:
    return item.stamp() if isinstance(item, CaseFiles) else stamp(item)
