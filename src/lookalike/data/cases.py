"""A case: the files that it is made of, and its images in their order."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from lookalike.console import warn
from lookalike.data.views import Views
from lookalike.errors import Message
from lookalike.io.archives import file_of, is_member, member_pixels
from lookalike.io.faults import is_no_fault
from lookalike.io.files import absolute
from lookalike.io.frames import FRAMES, Frames, is_slide, layout_of
from lookalike.io.pictures import digest_of, held_digest, in_parallel, stamp
from lookalike.io.raster import Refused, Window, in_each_window
from lookalike.io.reader import (
    DICOM_MARK_ENDS,
    PICTURE_SUFFIXES,
    AnyImage,
    HeldImage,
    Source,
    UnreadableImage,
    decode,
    is_dicom,
    opened,
    reading,
    whole_image,
)
from lookalike.io.slides import Slide, Tiling
from lookalike.io.volumes import Volume, is_nifti, read_nifti
from lookalike.settings import Settings

if TYPE_CHECKING:
    from lookalike.io.series import Series


# --- What a case is made of, without reading any of it.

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


# --- A case's images in their order, each read only when it is asked for.

_MOST_LOST = 0.2


@dataclass(frozen=True)
class Part:
    """One image of a case."""

    path: Path
    """Its file, or its tile; or its folder, if it crosses the files of a series."""
    place: int | None
    """Its slice or frame in that file as it is stored, from 0, if the file has several."""
    read: Callable[[Window | None], Image.Image]

    @property
    def name(self) -> str:
        return self.path.name + ("" if self.place is None else f", slice {self.place}")


@dataclass
class CaseImages:
    stack: CaseFiles
    parts: list[Part] = field(default_factory=list)
    volumes: list[tuple[int, Volume]] = field(default_factory=list)
    """Each with the number of its first part."""
    skipped: dict[str, str] = field(default_factory=dict)
    """File or part → why it is left out."""
    faults: list[str] = field(default_factory=list)
    """Such as missing slices."""
    is_sequential: bool = False
    """Whether its parts must be read in order, as the frames of an animation must."""

    def reduced(self, views: Views) -> Iterator[Image.Image | None]:
        """Each part for a model. None for a damaged one, and for one of a single tone, which holds no evidence.

        At the end, a case that has lost many is refused.
        """

        def read(part: Part) -> Image.Image | str | None:
            try:
                with reading(part.path):
                    image = views.reduce(part.read(views.settings.window))
            except UnreadableImage as error:
                return error.reason
            return None if all(low == high for low, high in image.getextrema()) else image  # type: ignore[misc]

        lost, shown = sum(not is_no_fault(reason) for reason in self.skipped.values()), 0
        total = lost + len(self.parts)
        images = map(read, self.parts) if self.is_sequential else in_parallel(read, self.parts)
        for part, found in zip(self.parts, images, strict=True):
            if isinstance(found, str):
                self.skipped[str(part.path.with_name(part.name))], lost = found, lost + (not is_no_fault(found))
            shown += isinstance(found, Image.Image)
            yield found if isinstance(found, Image.Image) else None
        for start, volume in self.volumes:
            name = self.parts[start].path
            self.skipped |= {f"{name}, frame {number}": reason for number, reason in volume.lost_frames.items()}
            lost += round(len(volume) * len(volume.lost_frames) / volume.shape[2])
        if lost > max(1, _MOST_LOST * total) or not shown:
            raise self._refusal(lost, total)

    def warn_of_faults(self) -> None:
        """Once it has been read."""
        for fault in self.faults:
            warn(Message(f"In a case, {fault}.", [self.stack.name]))
        if lost := [f"{Path(name).name} ({why})" for name, why in self.skipped.items() if not is_no_fault(why)]:
            warn(Message(f"{len(lost):,} images could not be read, and their case goes on without them.", lost))

    def _refusal(self, lost: int, total: int) -> UnreadableImage:
        reason = next(iter(sorted(self.skipped.values(), key=is_no_fault)), "it is blank")
        return UnreadableImage(
            self.stack.path, f"{lost} of its {total} images are lost, as {reason}" if lost and total > 1 else reason
        )


def open_case(stack: CaseFiles) -> CaseImages:
    """DICOM files are sorted by their tags, and take the place of the first of them. All others keep their order."""
    found = CaseImages(stack)
    dicom = {
        place: own
        for place, member in enumerate(() if stack.is_clip else stack.members)
        if (own := as_dicom(member)) and not (stack.tiling and isinstance(member, Path) and is_slide(member))
    }
    for place, member in enumerate(stack.members):
        if place not in dicom:
            try:
                _add_file(found, member)
            except UnreadableImage as error:
                found.skipped[str(member)] = error.reason
        elif place == next(iter(dicom)):
            from lookalike.io.series import series_in

            for series in series_in(dicom.values(), found.skipped):
                _add_series(found, series)
    if not found.parts:
        raise found._refusal(len(found.skipped), len(found.skipped))
    return found


def cover_of(item: CaseInput, window: Window | None, side: int) -> Image.Image:
    """One picture that stands for it, of at least `side` pixels if it has them: a case's middle image, or its slide."""
    if isinstance(item, Path):
        return decode(item, item, window, lambda size: side / max(size)).image
    if not isinstance(item, CaseFiles):
        return whole_image(item, window)
    with reading(item.path):
        if item.tiling and isinstance(first := item.members[0], Path) and is_slide(first, asks_for_tiles=True):
            return Slide(first).thumbnail(side)
        parts = open_case(item).parts
        return parts[len(parts) // 2].read(window)


def image_of(stack: CaseFiles, number: int, window: Window | None, side: int) -> Image.Image:
    """No larger than `side`."""
    with reading(stack.path):
        if not 0 <= number < len(parts := open_case(stack).parts):
            raise Refused(f"it has only {len(parts):,} images")
        (image := parts[number].read(window)).thumbnail((side, side))
    return image


def is_dicom_file(path: Path) -> bool:
    if path.suffix.lower() in PICTURE_SUFFIXES or is_nifti(path) or not path.is_file():
        return False
    try:
        with opened(path) as stream:
            return is_dicom(stream.read(DICOM_MARK_ENDS))
    except UnreadableImage:
        return False


def as_dicom(member: AnyImage) -> tuple[Path, Source] | None:
    if isinstance(member, Path):
        return (member, member) if is_dicom_file(member) else None
    content = member.content
    return (Path(member.name), content) if isinstance(content, bytes) and is_dicom(content[:DICOM_MARK_ENDS]) else None


def _add_file(found: CaseImages, member: AnyImage) -> None:
    path, tiling = member if isinstance(member, Path) else Path(member.name), found.stack.tiling
    if isinstance(member, Path) and not file_of(path).exists():
        found.skipped[str(path)] = "not found"
    elif isinstance(member, Path) and is_nifti(path):
        volumes, faults = read_nifti(path)
        found.faults += faults
        for turn, volume in enumerate(volumes):
            _add_volume(found, volume, path, turn * len(volume))
    elif (
        isinstance(member, Path)
        and is_member(path)
        and (pixels := member_pixels(path)) is not None
        and pixels.ndim == 4
    ):
        depth, height, width, _ = pixels.shape
        _add_volume(found, Volume((width, height, depth), lambda index: pixels[index, :, :, 0].T, None), path)
    elif isinstance(member, Path) and tiling and is_slide(path, asks_for_tiles=True):
        with reading(path):
            tiles = (slide := Slide(path)).tiles(tiling)
        found.parts += [Part(tile, None, partial(whole_image, tile)) for tile in tiles]
        found.faults += [no_resolution(tiling.microns)] * (slide.microns is None)
        found.skipped |= {} if tiles else {str(path): "it shows only glass"}
    elif found.stack.every_frame and layout_of(member) == FRAMES:
        frames, found.is_sequential = Frames(member), True
        found.parts += [Part(path, index, partial(frames.read, index)) for index in range(frames.count)]
    else:
        found.parts.append(Part(path, None, partial(whole_image, member)))


def no_resolution(microns: float) -> str:
    return f"it states no resolution, and is taken to have {microns:g} µm per pixel"


def _add_volume(found: CaseImages, volume: Volume, path: Path, first: int = 0) -> None:
    found.volumes.append((len(found.parts), volume))
    found.parts += [
        Part(path, first + volume.stored_index(index), partial(volume.image, index)) for index in range(len(volume))
    ]


def _add_series(found: CaseImages, series: "Series") -> None:
    found.faults += series.faults()
    if (volume := series.volume) is None:
        found.is_sequential |= series.slices[0].frame is not None
        for index, one in enumerate(series.slices):
            found.parts.append(Part(one.path, one.frame, partial(in_each_window, partial(series.picture, index))))
    elif volume.axis != 2:
        _add_volume(found, volume, series.files[0].parent if series.files[1:] else series.files[0])
    else:
        found.volumes.append((len(found.parts), volume))
        slices = (series.slices[volume.stored_index(index)] for index in range(len(volume)))
        found.parts += [Part(one.path, one.frame, partial(volume.image, index)) for index, one in enumerate(slices)]
