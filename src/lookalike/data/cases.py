"""The files of a case, and its images in their order.

A case is one image, or several that get one embedding. `CaseFiles` lists its files without reading them. `open_case`
gives its `CaseImages`, in which each image is decoded only when it is asked for.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from lookalike.console import warn
from lookalike.data.views import Views
from lookalike.errors import Message, counted
from lookalike.io.archives import file_of, is_member, member_pixels
from lookalike.io.faults import NOT_AN_IMAGE, is_intact_non_image
from lookalike.io.files import absolute
from lookalike.io.frames import FRAMES, VIDEO, Frames, is_slide, layout_of, open_video
from lookalike.io.grey_scales import ScanRules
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
from lookalike.io.video import DEFAULT_FRAMES_PER_SECOND, frame_path
from lookalike.io.volume_files import data_file_of, is_volume_file, read_volumes
from lookalike.io.volume_masks import has_mask_word
from lookalike.io.volumes import Volume
from lookalike.settings import Settings

if TYPE_CHECKING:
    from lookalike.io.series import Series


OWN_FILE = '{"files": ["."]}'
"""The value of `CaseFiles.text` for a case that consists of a single file, such as a volume."""
CUTTING_SETTINGS = ("tile_size", "microns_per_pixel", "slide_microns", "frames_per_second")
"""The settings that say how slides are cut into tiles and videos into frames. A model remembers them."""
WITHOUT_ITS_SERIES = (
    "a slice came without its series, so its grey levels are estimated from the slice alone. "
    "Give all files of the series, or the slice's path beside them"
)
"""The fault of an MR or PET slice that was given as bytes to a model whose grey scale depends on the whole series."""
_MAX_SHARE_LOST = 0.2
"""A case is refused if more than one of its images, and more than this share of them, cannot be read."""


class CaseKind(Settings):
    """How a model's images were joined into cases, and its slides and videos cut. New data are treated alike."""

    by: str | None = None
    """What joins images into one case: a column's title, `folder` or `series`. None if nothing joins them."""
    tile_size: int | None = None
    """The side of a slide's tiles in pixels, or None for the default."""
    microns_per_pixel: float | None = None
    """The resolution at which slides are cut into tiles, or None for the default."""
    slide_microns: float | None = None
    """The resolution of a slide that states none, or None if it is taken to be that of the tiles."""
    frames_per_second: float | None = None
    """The rate at which frames are taken from a video, or None for the default."""
    whole: bool = False
    """Whether the model was trained on cases of many images, and not on single images."""
    scan_rules: ScanRules | None = None
    """How the model reads scans, or None if that follows from `whole`."""

    @property
    def rules(self) -> ScanRules:
        return self.scan_rules or ("series" if self.whole else "file")

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.tile_size or Tiling.size, self.microns_per_pixel or Tiling.microns, self.slide_microns)

    @property
    def frame_rate(self) -> float:
        return self.frames_per_second or DEFAULT_FRAMES_PER_SECOND

    @property
    def asks_for_tiles(self) -> bool:
        return bool(self.tile_size or self.microns_per_pixel or self.slide_microns)


@dataclass(frozen=True)
class CaseFiles:
    """The files or in-memory images that make up one case. Creating this object reads none of them."""

    path: Path
    """The path that identifies the case: its folder, or its first file."""
    members: tuple[AnyImage, ...]
    tiling: Tiling | None = None
    """How the case's slides are cut into tiles. None if the case has no slide."""
    every_frame: bool = False
    """Whether each frame of a multi-frame file is read as a single image would be.

    If false, DICOM frames are read as a series, and any other file gives only its first frame. The cases that release
    0.2.0 stored are read in that way.
    """
    frame_rate: float | None = None
    """How many frames a second are taken from the case's videos. None if the case has no video."""
    rules: ScanRules = "series"
    """How the case's scans are read."""
    is_from_series: bool = False
    """Whether the case is one DICOM file that takes its grey scale from its series, if that lies in the same folder."""

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def text(self) -> str:
        """The case as JSON, for a split file or a gallery. Paths are relative, so that the case can be moved."""
        files = [Path(os.path.relpath(str(member), self.path)).as_posix() for member in self.members]
        tiling = {"tiling": [value for value in astuple(self.tiling) if value]} if self.tiling else {}
        optional = {"every_frame": self.every_frame, "frame_rate": self.frame_rate, "from_series": self.is_from_series}
        rules = {} if self.rules == "0.2" else {"rules": self.rules}
        return json.dumps(
            {"files": files} | tiling | {name: value for name, value in optional.items() if value} | rules
        )

    @property
    def is_clip(self) -> bool:
        """Whether the case is a single multi-frame file. Such a case may occur in a data set of single images."""
        return self.every_frame and len(self.members) == 1

    def stamp(self) -> list[int]:
        """Return a fingerprint that changes whenever a file of the case may have changed.

        It is empty if none of the files exists.
        """
        stamps = list(map(stamp, self._stored_files()))
        return list(hashlib.sha256(repr((self.text, stamps)).encode()).digest()[:16]) if any(stamps) else []

    def digest(self) -> str:
        """Return a hash of the contents of the case's files, which does not depend on their names or order.

        A file that cannot be opened is left out of the hash.
        """
        files = list(filter(stamp, self._stored_files()))
        digests = sorted(
            [*map(digest_of, files), *(held_digest(image) for image in self.members if isinstance(image, HeldImage))]
        )
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()[:32]

    def _stored_files(self) -> list[Path]:
        """Return the members that are files, and the files of voxels that belong to any `.mhd` or `.nhdr` headers."""
        files = [member for member in self.members if isinstance(member, Path)]
        return [*files, *filter(None, map(data_file_of, files))]


CaseInput = AnyImage | CaseFiles
"""Anything that gets one embedding: a single image, or the files of a case."""


def case_input_of(path: Path, text: str) -> Path | CaseFiles:
    """Rebuild a stored case from its path and its `CaseFiles.text`. An empty `text` means a single image."""
    if not text:
        return path
    stored = json.loads(text)
    members = tuple(absolute(path / file) for file in stored["files"])
    tiling = Tiling(*stored["tiling"]) if "tiling" in stored else None
    return CaseFiles(
        path,
        members,
        tiling,
        stored.get("every_frame", False),
        stored.get("frame_rate"),
        stored.get("rules", "0.2"),
        "from_series" in stored,
    )


def as_case_files(item: CaseInput) -> CaseFiles:
    """Return the input as `CaseFiles`. A single image becomes a case with one member."""
    if isinstance(item, CaseFiles):
        return item
    return (
        CaseFiles(absolute(item), (absolute(item),)) if isinstance(item, Path) else CaseFiles(Path(item.name), (item,))
    )


def files_of(item: CaseInput) -> list[Path]:
    """Return the paths of a case's files, without any images that exist only in memory."""
    return [member for member in as_case_files(item).members if isinstance(member, Path)]


def stamp_of(item: Path | CaseFiles) -> list[int]:
    """Return a fingerprint of an image file or a case, which changes whenever a file may have changed."""
    return item.stamp() if isinstance(item, CaseFiles) else stamp(item)


@dataclass(frozen=True)
class Part:
    """One image of a case, such as a slice, a frame or a tile."""

    path: Path
    """The path of the image's file, tile or frame. For a slice across a series' files, it is their folder."""
    place: int | None
    """The index of the slice or frame in its file, from 0 in stored order. None if the file has one image."""
    read: Callable[[Window | None], Image.Image]
    """Decodes the image with the given intensity window."""

    @property
    def name(self) -> str:
        """The image's name in a message, where slices count from 1."""
        return self.path.name + ("" if self.place is None else f", slice {self.place + 1}")


@dataclass
class CaseImages:
    """The images of an opened case in their order, with a record of what could not be read."""

    stack: CaseFiles
    parts: list[Part] = field(default_factory=list)
    volumes: list[tuple[int, Volume]] = field(default_factory=list)
    """The case's 3D volumes, each with the index in `parts` of its first slice."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The reason why each file or image was left out of the case, by its name."""
    faults: list[str] = field(default_factory=list)
    """Descriptions of problems that do not stop the case from being read, such as missing slices."""
    is_sequential: bool = False
    """Whether the images must be decoded one after another, as the frames of an animation must."""
    full_sizes: dict[Part, tuple[int, int]] = field(default_factory=dict)
    """The width and height in pixels of each image before it was shrunk. `reduced` fills this in as it reads."""

    def reduced(self, views: Views) -> Iterator[Image.Image | None]:
        """Yield each image of the case, shrunk to the size that a model needs.

        A damaged image yields None, and so does an image of one uniform colour, which holds no evidence. After the last
        image, this raises `UnreadableImage` if too many were damaged or none was usable.
        """

        def read(part: Part) -> Image.Image | str | None:
            try:
                with reading(part.path):
                    whole = part.read(views.settings.window)
                    self.full_sizes[part] = whole.size
                    image = views.reduce(whole)
            except UnreadableImage as error:
                return error.reason
            return None if all(low == high for low, high in image.getextrema()) else image  # type: ignore[misc]

        lost, usable = sum(not is_intact_non_image(reason) for reason in self.skipped.values()), 0
        total = lost + len(self.parts)
        images = map(read, self.parts) if self.is_sequential else in_parallel(read, self.parts)
        for part, result in zip(self.parts, images, strict=True):
            if isinstance(result, str):
                self.skipped[str(part.path.with_name(part.name))] = result
                lost += not is_intact_non_image(result)
            usable += isinstance(result, Image.Image)
            yield result if isinstance(result, Image.Image) else None
        for start, volume in self.volumes:
            name = self.parts[start].path
            self.skipped |= {f"{name}, frame {number + 1}": reason for number, reason in volume.lost_frames.items()}
            lost += round(len(volume) * len(volume.lost_frames) / volume.shape[2])
        if lost > max(1, _MAX_SHARE_LOST * total) or not usable:
            raise self._refusal(lost, total)

    def warn_of_faults(self) -> None:
        """Warn of the case's faults and unreadable images. Call this after the images have been read."""
        for fault in self.faults:
            warn(Message(f"In a case, {fault}.", [self.stack.name]))
        if warning := lost_images_warning(self.skipped.items()):
            warn(Message(*warning))

    def _refusal(self, lost: int, total: int) -> UnreadableImage:
        reason = next(iter(sorted(self.skipped.values(), key=is_intact_non_image)), "it is blank")
        return UnreadableImage(
            self.stack.path, f"{lost} of its {total} images are lost, as {reason}" if lost and total > 1 else reason
        )


def lost_images_warning(skipped: Iterable[tuple[str, str]]) -> tuple[str, list[str]] | None:
    """Return the text and the names of a warning about the damaged images of cases, or None if there are none.

    `skipped` holds the name of each file or image that was left out, with the reason.
    """
    lost = [f"{Path(name).name} ({reason})" for name, reason in skipped if not is_intact_non_image(reason)]
    text = f"{counted(len(lost), 'image')} could not be read. A case is used without such images."
    return (text, lost) if lost else None


def open_case(files: CaseFiles) -> CaseImages:
    """List the images of a case in their order. Raise `UnreadableImage` if the case has no readable image.

    DICOM files are sorted by their tags, and are inserted where the first DICOM file stood. All other files keep their
    order.
    """
    case = CaseImages(files)
    dicom = {
        place: source
        for place, member in enumerate(() if files.is_clip else files.members)
        if (source := as_dicom(member)) and not (files.tiling and isinstance(member, Path) and is_slide(member))
    }
    volumes = _volumes_without_masks(case)
    for place, member in enumerate(files.members):
        if place in volumes:
            for turn, volume in enumerate(volumes[place]):
                _add_volume(case, volume, member if isinstance(member, Path) else Path(member.name), turn * len(volume))
        elif place not in dicom:
            with _skipping(case, member):
                _add_file(case, member)
        elif place == next(iter(dicom)):
            from lookalike.io.series import series_in

            for series in series_in(dicom.values(), case.skipped, files.rules):
                with _skipping(case, series.files[0]):
                    _add_series(case, series)
    if not case.parts:
        raise case._refusal(len(case.skipped), len(case.skipped))
    return case


@contextmanager
def _skipping(case: CaseImages, member: AnyImage) -> Iterator[None]:
    """Record the member as skipped if this block cannot read it."""
    try:
        yield
    except UnreadableImage as error:
        case.skipped[str(member)] = error.reason


def _volumes_without_masks(case: CaseImages) -> dict[int, list[Volume]]:
    """Open the case's files of volumes, and return the volumes of each by its place among the members.

    A mask of the other members is recorded as skipped, and gets no volumes.
    """
    members, volumes, masks = case.stack.members, dict[int, list[Volume]](), dict[int, str]()
    for place, member in enumerate(members):
        if is_volume_file(member) and (not isinstance(member, Path) or member.exists()):
            volumes[place] = []
            with _skipping(case, member):
                volumes[place], faults = read_volumes(member, case.stack.rules)
                case.faults += [fault for fault in faults if fault not in case.faults]
                if members[1:] and case.stack.rules != "0.2" and volumes[place][0].is_label_map():
                    masks[place] = member.name
    if len(masks) == len(members):  # The case consists of shapes, so only the name can tell a mask from them.
        masks = {place: name for place, name in masks.items() if has_mask_word(name)}
    for place in masks if len(masks) < len(members) else ():
        volumes[place], case.skipped[str(members[place])] = [], f"{NOT_AN_IMAGE}a mask"
    return volumes


def cover_of(item: CaseInput, window: Window | None, side: int) -> Image.Image:
    """Return one picture that represents a case: its middle image, or a thumbnail of its slide.

    The picture is at least `side` pixels across, unless the original is smaller.
    """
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
    """Return the case's image with this index, shrunk so that neither side exceeds `side` pixels."""
    with reading(stack.path):
        if not 0 <= number < len(parts := open_case(stack).parts):
            raise Refused(f"it has only {counted(len(parts), 'image')}")
        (image := parts[number].read(window)).thumbnail((side, side))
    return image


def is_dicom_file(path: Path) -> bool:
    if path.suffix.lower() in PICTURE_SUFFIXES or is_volume_file(path) or not path.is_file():
        return False
    try:
        with opened(path) as stream:
            return is_dicom(stream.read(DICOM_MARK_ENDS))
    except UnreadableImage:
        return False


def as_dicom(member: AnyImage) -> tuple[Path, Source] | None:
    """Return the name and the source of a DICOM file or of DICOM bytes. Return None for any other image."""
    if isinstance(member, Path):
        return (member, member) if is_dicom_file(member) else None
    content = member.content
    return (Path(member.name), content) if isinstance(content, bytes) and is_dicom(content[:DICOM_MARK_ENDS]) else None


def _add_file(case: CaseImages, member: AnyImage) -> None:
    """Append the images of one file to the case: a volume's slices, a slide's tiles, frames, or a single image."""
    path, tiling = member if isinstance(member, Path) else Path(member.name), case.stack.tiling
    if isinstance(member, Path) and not file_of(path).exists():
        case.skipped[str(path)] = "not found"
    elif (
        isinstance(member, Path)
        and is_member(path)
        and (pixels := member_pixels(path)) is not None
        and pixels.ndim == 4
    ):
        depth, height, width, _ = pixels.shape
        _add_volume(case, Volume((width, height, depth), lambda index: pixels[index, :, :, 0].T, None), path)
    elif isinstance(member, Path) and tiling and is_slide(path, asks_for_tiles=True):
        with reading(path):
            tiles = (slide := Slide(path)).tiles(tiling)
        case.parts += [Part(tile, None, partial(whole_image, tile)) for tile in tiles]
        case.faults += [no_resolution(tiling.microns)] * (not (slide.microns or tiling.slide_microns))
        case.skipped |= {} if tiles else {str(path): "it shows only glass"}
    elif case.stack.frame_rate and layout_of(member) == VIDEO:
        _add_video(case, member, path, case.stack.frame_rate)
    elif case.stack.every_frame and layout_of(member) == FRAMES:
        frames, case.is_sequential = Frames(member), True
        case.parts += [Part(path, index, partial(frames.read, index)) for index in range(frames.count)]
    else:
        case.parts.append(Part(path, None, partial(whole_image, member)))


def _add_video(case: CaseImages, member: AnyImage, path: Path, frame_rate: float) -> None:
    with reading(path):
        times = (video := open_video(member)).sample(frame_rate, path)

    def read(milliseconds: int, _: Window | None) -> Image.Image:
        try:
            with reading(frame_path(path, milliseconds)):
                return video.read(milliseconds)
        finally:
            if milliseconds == times[-1]:
                video.close()

    case.parts += [Part(frame_path(path, time), None, partial(read, time)) for time in times]
    case.is_sequential = True


def no_resolution(microns: float) -> str:
    """Return the clause that tells the user which resolution is assumed for a slide that states none."""
    return f"it states no resolution, and is taken to have {microns:g} µm per pixel unless you pass --slide-microns"


def _add_volume(case: CaseImages, volume: Volume, path: Path, first: int = 0) -> None:
    case.volumes.append((len(case.parts), volume))
    case.parts += [
        Part(path, first + volume.stored_index(index), partial(volume.image, index)) for index in range(len(volume))
    ]


def _add_series(case: CaseImages, series: "Series") -> None:
    case.faults += series.faults()
    volume = series.volume()
    if volume is not None and case.stack.is_from_series and series.needs_other_slices:
        if not isinstance(series.slices[0].source, Path):
            case.faults.append(WITHOUT_ITS_SERIES)
        elif (whole := series.surrounding_volume()) is not None:
            volume.share_range([whole])
    if volume is None:
        case.is_sequential |= series.slices[0].frame is not None
        for index, slice_ in enumerate(series.slices):
            case.parts.append(Part(slice_.path, slice_.frame, partial(in_each_window, partial(series.picture, index))))
    elif volume.axis != 2 or series.slices[0].is_mosaic:
        _add_volume(case, volume, series.files[0].parent if series.files[1:] else series.files[0])
    else:
        case.volumes.append((len(case.parts), volume))
        slices = (series.slices[volume.stored_index(index)] for index in range(len(volume)))
        case.parts += [
            Part(slice_.path, slice_.frame, partial(volume.image, index)) for index, slice_ in enumerate(slices)
        ]
