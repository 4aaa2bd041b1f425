"""Render uploads and gallery cases for a browser: windowed, slice by slice, with a mask, or as part of a slide."""

import io
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image

from lookalike.api.queries import GalleryFiles, part_of
from lookalike.api.uploads import case_of_upload
from lookalike.data.cases import as_dicom, cover_of
from lookalike.data.planes import SeenCase, open_as_seen
from lookalike.data.views import Views
from lookalike.errors import LookalikeError, Message
from lookalike.gallery.store import GalleryCase
from lookalike.io.masks import at_size
from lookalike.io.pictures import as_jpeg, digest_of, picture_of
from lookalike.io.planes import cut_through, displayed_voxels, is_thick, section_counts
from lookalike.io.raster import NAMED_WINDOWS, Window
from lookalike.io.reader import DICOM_MARK_ENDS, Size, Source, decode, is_dicom, opened, reading
from lookalike.io.slides import Slide, box_of
from lookalike.io.video import frame_title
from lookalike.segment.accepted import RunMasks
from lookalike.segment.mask_files import with_outline
from lookalike.server import schemas
from lookalike.server.lookup import Lookup

_COLUMNS_AT_ONCE, _MOST_CUTS = 64, 256
# An image with values below -500 is taken to be CT: air is -1000 Hounsfield units, and other modalities have no such
# values.
_CT_DARKEST_BELOW, _RANGE_OF_CT = -500, (-1024.0, 3071.0)


class Pictures:
    def __init__(self, lookup: Lookup, files: GalleryFiles, masks: RunMasks) -> None:
        self._lookup, self._files, self._masks = lookup, files, masks
        self._window = lookup.searcher.encoder.views.settings.window
        # Two volumes are kept, for the two sides of a comparison.
        self._voxels = lru_cache(2)(displayed_voxels)

    def view(self, content: Source, shown: schemas.Shown, digest: str = "") -> bytes:
        image = decode(content, Path(), shown.window or self._window, lambda size: shown.side / max(size)).image
        image.thumbnail((shown.side, shown.side))
        if shown.mask:
            digest = digest or digest_of(content)
            image = self._outlined(image, digest, 0, lambda views: picture_of(content, Path(), views).reduced)
        return as_jpeg(image, shown.side)

    def upload(self, content: bytes, shown: schemas.ShownCase) -> bytes:
        contents = self._images_of(content)
        return self._part(contents, shown) if contents else self.view(content, shown)

    def mask(self, content: bytes) -> bytes:
        png, segmenter = io.BytesIO(), self._masks.segmenter()
        picture = picture_of(content, Path(), segmenter.views)
        mask = _resized_mask(segmenter.threshold, segmenter.probabilities([picture.reduced])[0], picture.size)
        Image.fromarray(mask * np.uint8(255)).save(png, "PNG")
        return png.getvalue()

    def preview(self, case_id: str) -> bytes:
        return self._files.preview(self._lookup.names.stored_id(case_id))

    def image(self, case_id: str, shown: schemas.ShownCase) -> bytes:
        contents = self._files.contents(case := self._lookup.case(case_id))
        if not (contents := contents or (None if shown.number is None else self._video_around(case))):
            return self.view(self._files.source(case)[0], shown, case.digest)
        if shown.number is None and box_of(contents.parts[0].path):
            return as_jpeg(cover_of(contents.stack, None, shown.side), shown.side)
        return self._part(contents, shown, case.digest if case.images else "")

    def _video_around(self, case: GalleryCase) -> SeenCase | None:
        return self._files.video_around(case, self._lookup.searcher.encoder.description.cases.frame_rate)

    def _cut(self, contents: SeenCase, plane: str, shown: schemas.ShownCase) -> bytes:
        """Render a cut across the slices of the volume that holds the image `shown.number`."""
        number = shown.number or 0
        volume = next((volume for start, volume in contents.volumes if 0 <= number - start < len(volume)), None)
        if not (volume and is_thick(volume)):
            raise LookalikeError(Message("This image is not part of a volume that can be cut in three planes."))
        if shown.cut >= (count := section_counts(volume, _MOST_CUTS).get(plane, 0)):
            raise LookalikeError(Message(f"The volume has {count} cuts in this plane."))
        with reading(contents.stack.path):
            voxels = self._voxels(volume, shown.window or self._window)
        return as_jpeg(cut_through(volume, voxels, plane, (shown.cut + 0.5) / count), shown.side)

    def _part(self, contents: SeenCase, shown: schemas.ShownCase, digest: str = "") -> bytes:
        if shown.plane:
            return self._cut(contents, shown.plane, shown)
        middle = contents.stacks.cover(range(len(contents.parts)))
        part = part_of(contents, number := middle if shown.number is None else shown.number)
        with reading(part.path):
            (image := part.read(shown.window or self._window)).thumbnail((shown.side, shown.side))
            if shown.mask:
                image = self._outlined(image, digest, number, partial(contents.reduced_image, number))
        return as_jpeg(image, shown.side)

    def region(self, case_id: str, asked: schemas.Region) -> bytes:
        if not (tiles := self._tiles_of(self._lookup.case(case_id))) or asked.number >= len(tiles):
            raise LookalikeError(
                Message("This case is not part of a whole-slide image, or the slide's file is missing or has changed.")
            )
        left, top, right, bottom = asked.box
        with reading(path := tiles[asked.number].parent):
            width, height = (slide := Slide(path)).size
            if not (0 <= left < right <= width and 0 <= top < bottom <= height):
                raise LookalikeError(Message(f"The box must lie within the slide's {width} × {height} pixels."))
            scale = min(1, asked.side / max(right - left, bottom - top))
            shown = slide.region((left, top, right, bottom), max(1, round(scale * (right - left))), marks_damage=True)
        return as_jpeg(shown, asked.side)

    def display_of_image(self, content: bytes) -> schemas.Display:
        if not (contents := self._images_of(content)):
            return schemas.Display(tones=self._grey_levels_of_file(content))
        return _display(contents, self._grey_levels_of_case(contents))

    def _images_of(self, content: bytes) -> SeenCase | None:
        """Open an upload of several images in the order in which a search sees them. Return None for a single image."""
        model = self._lookup.searcher.encoder.description
        files = case_of_upload(content, model.cases)
        return open_as_seen(files, model.views) if files else None

    def display_of_case(self, case_id: str, number: int) -> schemas.Display:
        contents = self._files.contents(case := self._lookup.case(case_id))
        count = len(contents.parts) if contents else 1
        if (tiles := self._tiles_of(case)) and box_of(tile := tiles[min(number, count - 1)]):
            with reading(tile.parent):
                width, height = (opened_slide := Slide(tile.parent)).size
            boxes = [box_of(path) if path.parent == tile.parent else None for path in tiles]
            slide_id = self._lookup.names.slide_id(tile.parent)
            slide = schemas.Slide(id=slide_id, width=width, height=height, microns=opened_slide.microns, boxes=boxes)
            tiles_in_order = schemas.Stack(name="", noun="tile", first=0, count=count)
            return schemas.Display(images=count, stacks=[tiles_in_order], slide=slide)
        if contents:
            return _display(contents, self._grey_levels_of_case(contents))
        if (video := self._video_around(case)) and Path(case.path) in (frames := [part.path for part in video.parts]):
            return _display(video, None, own_image=frames.index(Path(case.path)))
        return schemas.Display(tones=self._grey_levels_of_file(self._files.source(case)[0]))

    def _tiles_of(self, case: GalleryCase) -> list[Path]:
        """Return the paths of a case's images if any of them is a tile of a slide, and otherwise an empty list."""
        if contents := self._files.contents(case):
            paths = [part.path for part in contents.parts]
            return paths if any(map(box_of, paths)) else []
        return [Path(case.path)] if box_of(Path(case.path)) and not self._files.source(case)[1] else []

    def _grey_levels_of_case(self, contents: SeenCase) -> schemas.Tones | None:
        """Return the window of a case's first volume or, if each file is shown in its own, that of the middle file."""
        volume = contents.volumes[0][1] if contents.volumes else None
        if volume is not None and (volume.as_files is None or self._window):
            with reading(contents.stack.path):
                return _grey_levels(volume.range, self._window)
        members = contents.stack.members
        dicom = next(filter(None, map(as_dicom, members[len(members) // 2 :])), None)
        if (tones := dicom and self._grey_levels_of_file(dicom[1])) and not self._window:
            tones.may_vary = True
        return tones or None

    def _grey_levels_of_file(self, source: Source) -> schemas.Tones | None:
        """Return the window and the range of values of a greyscale DICOM file, or None for any other file."""
        with opened(source) as stream, reading(Path()):
            if not is_dicom(stream.read(DICOM_MARK_ENDS)):
                return None
            from lookalike.io.dicom.grey import range_and_window

            levels = range_and_window(stream)
        return _grey_levels(levels[0], self._window or levels[1]) if levels else None

    def _outlined(
        self, image: Image.Image, digest: str, number: int, reduce: Callable[[Views], Image.Image]
    ) -> Image.Image:
        self._masks.require_any()
        return with_outline(image, self._masks.best(digest, number, reduce, image.size[::-1])[0])


def _display(contents: SeenCase, tones: schemas.Tones | None, own_image: int | None = None) -> schemas.Display:
    return schemas.Display(
        images=len(contents.parts),
        stacks=_stacks(contents),
        own_image=own_image,
        frame_rate=contents.stack.frame_rate,
        titles=_titles(contents),
        tones=tones,
    )


def _stacks(contents: SeenCase) -> list[schemas.Stack]:
    """Divide a case's images into the stacks that a viewer offers, and add the cuts through each thick volume."""
    planes = {number: plane for plane in contents.planes for number in plane.numbers}
    stacks = []
    for _, run in groupby(range(len(contents.parts)), lambda number: id(planes.get(number))):
        first, count = (numbers := list(run))[0], len(numbers)
        sequence, is_section = contents.stacks.name(first)
        if not (plane := planes.get(first)) or not plane.volume.is_spatial:
            is_film = plane or contents.stack.frame_rate or contents.stack.is_clip
            stacks.append(schemas.Stack(name=sequence, noun="frame" if is_film else "image", first=first, count=count))
            continue
        volume = plane.volume
        sequence = sequence or volume.sequence * (len(contents.volumes) > 1)
        name = f"{sequence} {plane.plane}".strip()
        stacks.append(schemas.Stack(name=name, noun="section" if is_section else "slice", first=first, count=count))
        if not is_section and is_thick(volume):
            stacks += [
                schemas.Stack(name=f"{sequence} {across}".strip(), noun="slice", first=first, count=cuts, plane=across)
                for across, cuts in section_counts(volume, _MOST_CUTS).items()
            ]
    return stacks


def _titles(contents: SeenCase) -> list[str] | None:
    if not (contents.stacks.runs or contents.stack.frame_rate):
        return None
    return [frame_title(part.path) or contents.stacks.title(number) for number, part in enumerate(contents.parts)]


def _grey_levels(span: tuple[float, float], window: Window | None) -> schemas.Tones:
    centre, width = window[:2] if window else (sum(span) / 2, (span[1] - span[0]) or 1)
    is_ct = span[0] < _CT_DARKEST_BELOW
    low, high = _RANGE_OF_CT if is_ct else (min(span[0], centre - width / 2), max(span[1], centre + width / 2))
    return schemas.Tones(centre=centre, width=width, low=low, high=high, presets=NAMED_WINDOWS if is_ct else {})


def _resized_mask(threshold: float, probability: np.ndarray, size: Size) -> np.ndarray:
    """Resize a probability map and threshold it, in strips, so that a large image is never held as floats.

    The result equals `at_size(...) > threshold`, because Pillow also resizes the rows first and then the columns.
    """
    width, height = size
    wide, mask = at_size(probability, (len(probability), width)), np.empty((height, width), bool)
    for left in range(0, width, _COLUMNS_AT_ONCE):
        strip = wide[:, left : left + _COLUMNS_AT_ONCE]
        mask[:, left : left + _COLUMNS_AT_ONCE] = at_size(strip, (height, strip.shape[1])) > threshold
    return mask
