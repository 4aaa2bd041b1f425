"""Write the masks of images, volumes and slides in each format, with a table of their sizes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import minimum_filter

from lookalike.config.options import MaskFormat
from lookalike.console import note, progress_bar
from lookalike.data.cases import CaseFiles, CaseInput, Part, files_of, is_dicom_file
from lookalike.data.dataset import Dataset
from lookalike.data.views import read_pictures
from lookalike.errors import LookalikeError
from lookalike.io.archives import is_member
from lookalike.io.mask_writing import colour_of, require_dicom_writer, write_dicom_segmentation, write_geojson
from lookalike.io.masks import at_size
from lookalike.io.reader import UnreadableImage, read_whole, reading
from lookalike.io.slides import PixelBox, Slide, box_of, is_tile
from lookalike.io.spacing import area_of_image, voxel_sizes
from lookalike.io.structures import label_values
from lookalike.io.video import time_of
from lookalike.io.volume_files import is_volume_file
from lookalike.io.volume_writing import needs_resampling, write_on_volume
from lookalike.segment.mask_folder import MaskFolder, Row
from lookalike.segment.prediction import Outliner
from lookalike.segment.slices import Slices
from lookalike.storage.atomic import atomic_path

_SUFFIXES = {"png": ".png", "nifti": ".nii.gz", "dicom-seg": ".dcm", "geojson": ".geojson"}
_OVERLAY, _PROBABILITY, _UNNAMED = "_overlay.png", "_probability", "object"
_TINT, _PIXELS_PER_LINE_WIDTH = 30, 200
_MOST_PIXELS_OF_A_MOSAIC = 64_000_000


def with_outline(image: Image.Image, mask: np.ndarray) -> Image.Image:
    """Return the image with a line just inside the mask's edge, and a faint tint over the masked area.

    With masks (K, H, W), each structure gets a colour of its own.
    """
    line = max(1, round(max(image.size) / _PIXELS_PER_LINE_WIDTH))
    for structure, one in enumerate(mask.reshape(-1, *mask.shape[-2:])):
        inner = minimum_filter(one, 2 * line + 1, mode="constant", cval=False)
        opacity = np.where(inner, np.uint8(_TINT), one * np.uint8(255))
        image = Image.composite(Image.new("RGB", image.size, colour_of(structure)), image, Image.fromarray(opacity))
    return image


@dataclass(frozen=True)
class _Layer:
    """One file of a mask: what is added to its name, and the value that it gives to each of its structures."""

    ending: str
    values: dict[int, int]

    def drawn(self, mask_of: Callable[[int], np.ndarray]) -> np.ndarray:
        labels = None
        for structure, value in self.values.items():
            mask = mask_of(structure)
            labels = np.zeros_like(mask, np.uint8) if labels is None else labels
            labels[mask] = value
        assert labels is not None
        return labels


class MaskWriter:
    """Segments the entries of a data set, and writes their masks."""

    def __init__(
        self, outliner: Outliner, folder: MaskFolder, asked: MaskFormat | None, overlays: bool, probabilities: bool
    ) -> None:
        self._outliner, self._folder, self._asked = outliner, folder, asked
        self._overlays, self._probabilities = overlays, probabilities
        self._names = [structure.name for structure in outliner.structures] or [_UNNAMED]
        self._endings = [f"_{structure.file_name}" for structure in outliner.structures] if self._names[1:] else [""]

    def write(self, dataset: Dataset) -> list[Row]:
        """Write all masks and the table of their sizes, and return a row for each mask and structure.

        A row holds the image's `path`, the `mask` file, the share of the image that is `foreground`, and the mask's
        size. A multi-frame file gets a mask and a row for each `frame`, and the rows of a video have their `seconds`.
        """
        stills, cases, slides = list[Path](), list[CaseFiles](), defaultdict[Path, list[Path]](list)
        for item in dataset.inputs():
            if isinstance(item, CaseFiles):
                cases.append(item)
            else:
                (slides[item.parent] if self._format_of(item) == "geojson" and is_tile(item) else stills).append(item)
        self._check(stills, cases, list(slides), dataset.skipped)
        rows: list[Row] = []
        with progress_bar("Segmenting", len(dataset)) as advance:
            for path, size, probabilities in self._of_files(stills, dataset.skipped, advance):
                whole = partial(read_whole, path, self._outliner.views.window)
                rows += self._write_image(path, "", probabilities, size, whole, area_of_image(path))
            for slide, tiles in slides.items():
                found = self._of_files(tiles, dataset.skipped, advance)
                rows += self._write_slide(slide, tiles, ((tile, values) for tile, _, values in found))
            for files in (files for files in cases if str(files) not in dataset.skipped):
                try:
                    rows += self._write_case(files)
                except UnreadableImage as error:
                    dataset.skipped[str(files)] = error.reason
                advance(1)
        dataset.drop_skipped()
        self._folder.write_sizes(rows)
        return rows

    def _format_of(self, item: CaseInput) -> MaskFormat:
        first = files_of(item)[0]
        is_case = isinstance(item, CaseFiles)
        is_series = isinstance(item, CaseFiles) and not item.is_clip and not item.tiling and is_dicom_file(first)
        is_volume = is_series or (is_case and (is_volume_file(first) or is_member(first)))
        is_slide = isinstance(item, CaseFiles) and item.tiling is not None
        chosen = self._asked or ("geojson" if is_slide else "nifti" if is_volume else "png")
        if (chosen == "nifti" and not is_volume) or (chosen == "dicom-seg" and not is_series):
            needs = "volumes and DICOM series" if chosen == "nifti" else "DICOM series"
            raise LookalikeError(f"--format {chosen} is for {needs}, and {item} is none. Leave out --format.")
        return chosen

    def _check(self, stills: list[Path], cases: list[CaseFiles], slides: list[Path], skipped: dict[str, str]) -> None:
        """Refuse the options and the output folder, if anything is wrong with them, before any file is written."""
        names = [
            *((path, "", self._format_of(path), False) for path in stills),
            *((path, "", "geojson", True) for path in slides),
        ]
        for files in cases:
            if (chosen := self._format_of(files)) in ("nifti", "dicom-seg") or (files.tiling and chosen == "geojson"):
                names.append((files.path, "", chosen, True))
                continue
            try:
                parts = self._open(files).case.parts
            except UnreadableImage as error:
                skipped[str(files)] = error.reason
            else:
                names += [(*_name_of(files, index, part), chosen, False) for index, part in enumerate(parts)]
        formats = {chosen for _, _, chosen, is_whole in names if is_whole}
        if self._overlays and formats:
            raise LookalikeError(
                "Overlay pictures are not made for volumes and whole slides. Leave out --overlays and open the mask "
                "together with its data in a viewer, or pass --format png."
            )
        if self._probabilities and formats - {"nifti"}:
            raise LookalikeError("--probabilities of volumes and slides need --format nifti or png.")
        if "dicom-seg" in formats:
            require_dicom_writer()
        outliner, has_files = self._outliner, any(is_volume_file(files.path) for files in cases)
        if has_files and outliner.learned_from_files and not outliner.views.window:
            note(
                "The run was trained without --window, so a volume's grey levels may differ from those of the images "
                "that the segmenter was trained on."
            )
        sources = {files.path: files_of(files)[0] for files in cases}
        targets = [
            (sources.get(path, path), self._folder.file(path, name + ending))
            for path, name, chosen, _ in names
            for ending in self._all_endings(chosen)
        ]
        self._folder.check(targets)

    def _all_endings(self, chosen: str) -> list[str]:
        suffix = _SUFFIXES[chosen]
        probabilities = [f"{end}{_PROBABILITY}{suffix if chosen == 'nifti' else '.png'}" for end in self._endings]
        masks = [layer.ending + suffix for layer in self._layers(chosen)]
        return [*masks, *[_OVERLAY] * self._overlays, *probabilities * self._probabilities]

    def _layers(self, chosen: str) -> list[_Layer]:
        """Return the files of a mask. Structures come out as they went in: as one map of labels, or in a file each."""
        count, values = len(self._names), label_values(self._outliner.structures)
        if chosen in ("dicom-seg", "geojson"):
            return [_Layer("", dict.fromkeys(range(count), 1))]
        if values and (count > 1 or chosen == "nifti"):
            return [_Layer("", dict(enumerate(values)))]
        return [_Layer(end, {index: 255 if chosen == "png" else 1}) for index, end in enumerate(self._endings)]

    def _open(self, files: CaseFiles) -> Slices:
        return Slices(files, self._outliner.views, self._outliner.sequence, self._outliner.learned_from_files)

    def _of_files(
        self, paths: Sequence[Path], skipped: dict[str, str], advance: Callable[[float], None]
    ) -> Iterator[tuple[Path, tuple[int, ...], np.ndarray]]:
        for batch in read_pictures(self._outliner.views, paths, skipped):
            for picture, probabilities in zip(batch, self._outliner.of_pictures(batch), strict=True):
                yield picture.path, picture.size[::-1], probabilities
            advance(len(batch))

    def _rows(self, source: object, file_of: Callable[[_Layer], Path], chosen: str, sizes: Sequence[Row]) -> list[Row]:
        return [
            {"path": str(source), "mask": str(file_of(layer))}
            | ({"structure": self._names[structure]} if self._outliner.structures else {})
            | sizes[structure]
            for layer in self._layers(chosen)
            for structure in layer.values
        ]

    def _write_image(
        self,
        path: Path,
        name: str,
        probabilities: np.ndarray,
        size: Sequence[int],
        whole: Callable[[], Image.Image],
        area: float | None,
    ) -> list[Row]:
        masks, chosen = self._outliner.masks(probabilities, size), self._asked or "png"

        def file_of(layer: _Layer) -> Path:
            return self._folder.file(path, name + layer.ending + _SUFFIXES[chosen])

        for layer in self._layers(chosen):
            if chosen == "geojson":
                write_geojson(file_of(layer), self._names, masks.__getitem__)
            else:
                _save(Image.fromarray(layer.drawn(masks.__getitem__)), file_of(layer))
        if self._overlays:
            image = whole()
            shown = masks if image.size[::-1] == tuple(size) else self._outliner.masks(probabilities, image.size[::-1])
            _save(with_outline(image, shown), self._folder.file(path, name + _OVERLAY))
        for ending, values in zip(self._endings, probabilities, strict=True) if self._probabilities else ():
            _save(
                Image.fromarray(_as_levels(values, size)), self._folder.file(path, f"{name}{ending}{_PROBABILITY}.png")
            )
        sizes: list[Row] = [
            {"foreground": share, "pixels": int(mask.sum()), **({"area_mm2": area * share} if area else {})}
            for mask, share in zip(masks, masks.mean(axis=(1, 2)).tolist(), strict=True)
        ]
        return self._rows(path, file_of, chosen, sizes)

    def _write_case(self, files: CaseFiles) -> list[Row]:
        slices, chosen, rows = self._open(files), self._format_of(files), list[Row]()
        parts = slices.case.parts
        if chosen in ("nifti", "dicom-seg"):
            rows = self._write_volume(slices, chosen)
        elif files.tiling and chosen == "geojson":
            tiles = [part.path for part in parts]
            if not all(map(is_tile, tiles)) or len({tile.parent for tile in tiles}) > 1:
                raise UnreadableImage(files.path, "it holds more than one slide. Pass --case none")
            found = zip(tiles, self._outliner.of_slices(slices), strict=True)
            rows = self._write_slide(files.path, tiles, ((tile, v) for tile, v in found if v is not None))
        else:
            for index, (part, values) in enumerate(zip(parts, self._outliner.of_slices(slices), strict=True)):
                if str(part.path.with_name(part.name)) in slices.case.skipped:
                    continue
                path, name = _name_of(files, index, part)
                values = np.zeros((len(self._names), 1, 1)) if values is None else values
                whole, area = partial(part.read, self._outliner.views.window), area_of_image(part.path, part.place or 0)
                written = self._write_image(path, name, values, slices.mask_size(index), whole, area)
                rows += [{**row, "frame": index, **time_of(part.path)} if name else row for row in written]
        slices.case.warn_of_faults()
        return rows

    def _write_volume(self, slices: Slices, chosen: str) -> list[Row]:
        """Segment a volume slice by slice, and write its mask. NIfTI holds several time points along a fourth axis."""
        path, volumes = slices.files.path, slices.volumes
        if not volumes:
            raise UnreadableImage(path, "it is not one grey volume. Pass --case series, or --format png")
        volume, count = volumes[0], len(slices) // len(volumes)
        if chosen == "dicom-seg" and (volumes[1:] or not volume.dicom_frames or volume.affine is None):
            raise UnreadableImage(path, "it is not one series of slices with positions. Pass --format nifti")
        # A volume's masks are kept as bits, so that many structures fit in memory.
        packed, kept = defaultdict[int, dict[int, np.ndarray]](dict), dict[int, np.ndarray]()
        for index, values in enumerate(self._outliner.of_slices(slices)):
            if values is not None:
                kept |= {index: values} if self._probabilities else {}
                for structure, mask in enumerate(self._outliner.masks(values, slices.mask_size(index))):
                    packed[structure] |= {index: np.packbits(mask)} if mask.any() else {}

        def voxels(planes: Iterator[tuple[int, np.ndarray]], dtype: type) -> np.ndarray:
            result: np.ndarray = np.zeros((len(volumes), *volume.shape[::-1]), dtype).transpose(0, 3, 2, 1)
            for index, plane in planes:
                slices.plane(result[index // count], index)[:] = plane
            return result

        def mask_of(structure: int) -> np.ndarray:
            size = slices.mask_size(0)
            return voxels(
                (
                    (i, np.unpackbits(bits, count=math.prod(size)).reshape(size))
                    for i, bits in packed[structure].items()
                ),
                bool,
            )

        def write_nifti(values: np.ndarray, file: Path) -> None:
            write_on_volume([np.moveaxis(one, 2, 0).__getitem__ for one in values], np.uint8, volume, file)

        def file_of(layer: _Layer) -> Path:
            return self._folder.file(path, layer.ending + _SUFFIXES[chosen])

        if chosen == "nifti" and needs_resampling(volume):
            note("This series is tilted or unevenly spaced, so its mask is resampled to a regular grid in its place.")
        for layer in self._layers(chosen):
            if chosen == "nifti":
                write_nifti(layer.drawn(mask_of), file_of(layer))
            else:
                write_dicom_segmentation(
                    file_of(layer), volume, self._names, lambda k: mask_of(k)[0], self._outliner.is_automatic
                )
        for structure, ending in enumerate(self._endings) if self._probabilities else ():
            levels = ((index, _as_levels(values[structure], slices.mask_size(index))) for index, values in kept.items())
            write_nifti(voxels(levels, np.uint8), self._folder.file(path, f"{ending}{_PROBABILITY}.nii.gz"))

        sizes: list[Row] = []
        for structure in range(len(self._names)):
            in_frames = np.count_nonzero(mask := mask_of(structure), axis=(1, 2)).mean(axis=0)
            sizes.append({"foreground": float(in_frames.sum() / mask[0].size), "voxels": int(np.count_nonzero(mask))})
            if measured := voxel_sizes(volume):  # Time points and the frames of a loop are averaged.
                sizes[-1][measured[0]] = float(in_frames @ measured[1]) / (1 if volume.is_spatial else len(in_frames))
        return self._rows(slices.files, file_of, chosen, sizes)

    def _write_slide(self, path: Path, tiles: Sequence[Path], found: Iterator[tuple[Path, np.ndarray]]) -> list[Row]:
        """Join the masks of a slide's tiles into a mosaic, and write its outlines in the slide's full-size pixels."""
        boxes: dict[Path, PixelBox] = {tile: box for tile in tiles if (box := box_of(tile))}
        corners = np.array(list(boxes.values()))
        corner, side = corners[:, :2].min(axis=0), int(corners[0, 2] - corners[0, 0])
        columns, lines = (corners[:, 2:].max(axis=0) - corner) // side
        cell = max(1, min(self._outliner.views.width, math.isqrt(_MOST_PIXELS_OF_A_MOSAIC // (columns * lines))))
        packed = {tile: np.packbits(self._outliner.masks(values, (cell, cell)), axis=2) for tile, values in found}

        def mosaic(structure: int) -> np.ndarray:
            mask = np.zeros((lines * cell, columns * cell), bool)
            for tile, bits in packed.items():
                left, top = (boxes[tile][:2] - corner) // side * cell
                mask[top : top + cell, left : left + cell] = np.unpackbits(bits[structure], axis=1, count=cell)
            return mask

        write_geojson(file := self._folder.file(path, _SUFFIXES["geojson"]), self._names, mosaic, side / cell, corner)
        with reading(path):
            slide = Slide(tiles[0].parent)
        sizes: list[Row] = []
        for pixels in (int(np.count_nonzero(mosaic(k))) * (side / cell) ** 2 for k in range(len(self._names))):
            area: Row = {"area_mm2": pixels * (slide.microns / 1000) ** 2} if slide.microns else {}
            sizes.append({"foreground": pixels / math.prod(slide.size), "pixels": round(pixels), **area})
        return self._rows(path, lambda _: file, "geojson", sizes)


def _name_of(files: CaseFiles, index: int, part: Part) -> tuple[Path, str]:
    """Return the path that an image's mask is named after, and what follows it.

    The mask of a frame or a slice goes into a folder that is named after its case.
    """
    is_own_file = part.place is None and (part.path in files.members or is_tile(part.path))
    return (part.path, "") if is_own_file else (files.path, f"/frame_{index:05d}")


def _as_levels(probabilities: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return np.rint(255 * at_size(probabilities, size)).astype(np.uint8)


def _save(image: Image.Image, target: Path) -> None:
    with atomic_path(target) as temporary:
        image.save(temporary, "PNG")
