"""Writing masks for other tools: as a DICOM segmentation, and as the GeoJSON that QuPath reads."""

import json
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from lookalike.errors import LookalikeError
from lookalike.io.reader import UnreadableImage, reading
from lookalike.io.volumes import Volume
from lookalike.storage.atomic import atomic_path, write_text

COLOURS = (
    *((0, 230, 118), (255, 64, 129), (41, 182, 246), (255, 214, 0)),
    *((179, 136, 255), (255, 110, 64), (24, 255, 255), (198, 255, 0)),
)
"""The colours of the structures in turn, in pictures and in other tools."""
# The standard requires these tags but lets them be empty. Anonymisers often delete them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("StudyID", "StudyDate", "StudyTime", "AccessionNumber"),
)
_LONGEST_LABEL, _NUMBER_OF_THE_SERIES = 64, 900


def colour_of(structure: int) -> tuple[int, int, int]:
    return COLOURS[structure % len(COLOURS)]


def require_dicom_writer() -> None:
    if not find_spec("highdicom"):
        raise LookalikeError(
            'Writing DICOM SEG needs highdicom. In lookalike\'s folder, run: pip install ".[dicom-seg]"'
        )


def write_dicom_segmentation(
    path: Path, volume: Volume, names: Sequence[str], voxels_of: Callable[[int], np.ndarray], is_automatic: bool
) -> None:
    """Write a segment for each name, on the frames of the DICOM series that `volume` was read from.

    `voxels_of` returns a structure's mask (I, J, K). The file copies the patient's and the study's tags, as it must.
    """
    import highdicom
    from pydicom import dcmread
    from pydicom.sr.codedict import codes

    first = volume.dicom_frames[0][0]
    with reading(first):
        sources = [dcmread(file, stop_before_pixels=True) for file in dict.fromkeys(f for f, _ in volume.dicom_frames)]
    for source in sources:
        for tag in _MAY_BE_EMPTY:
            setattr(source, tag, source.get(tag))
    places = [index if frame is None else frame for index, (_, frame) in enumerate(volume.dicom_frames)]
    count = len(sources) if sources[1:] else int(sources[0].get("NumberOfFrames") or 1)
    pixels = np.zeros((count, volume.shape[1], volume.shape[0], len(names)), bool)
    for structure in range(len(names)):
        pixels[places, :, :, structure] = voxels_of(structure).T

    software = version("lookalike")
    algorithm = highdicom.AlgorithmIdentificationSequence("lookalike", codes.DCM.ArtificialIntelligence, software)
    segments = [
        highdicom.seg.SegmentDescription(
            number,
            name.replace("\\", "-")[:_LONGEST_LABEL],
            codes.SCT.Tissue,
            codes.SCT.Tissue,
            "AUTOMATIC" if is_automatic else "SEMIAUTOMATIC",
            algorithm,
        )
        for number, name in enumerate(names, 1)
    ]
    try:
        segmentation = highdicom.seg.Segmentation(
            sources,
            pixels,
            "BINARY",
            segments,
            series_instance_uid=highdicom.UID(),
            series_number=_NUMBER_OF_THE_SERIES,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="lookalike",
            manufacturer_model_name="lookalike",
            software_versions=software,
            device_serial_number="0",
            omit_empty_frames=bool(pixels.any()),
            series_description="lookalike, for research only",
            specific_character_set="ISO_IR 192",
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = f"its tags allow no DICOM segmentation ({error}). Pass --format nifti"
        raise UnreadableImage(first, reason) from error
    with atomic_path(path) as temporary:
        segmentation.save_as(temporary)


def write_geojson(
    path: Path,
    names: Sequence[str],
    mask_of: Callable[[int], np.ndarray],
    scale: float = 1,
    corner: Sequence[float] = (0, 0),
) -> None:
    """Write an annotation for each separate piece of each structure, classified by the structure's name.

    `mask_of` returns a structure's mask (H, W). A pixel of it is `scale` pixels of the image wide, and its top left
    corner lies at `corner`. Coordinates count from the image's top left corner, with y pointing down.
    """
    features: list[dict[str, Any]] = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [(ring * scale + corner).round(2).tolist() for ring in rings],
            },
            "properties": {"objectType": "annotation", "classification": {"name": name, "color": colour_of(index)}},
        }
        for index, name in enumerate(names)
        for rings in _polygons(mask_of(index))
    ]
    write_text(path, json.dumps({"type": "FeatureCollection", "features": features}))


def _polygons(mask: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yield each polygon's outer ring and holes as closed (x, y) points around the centres of the mask's pixels."""
    from contourpy import contour_generator

    pieces = ndimage.label(mask)[0]
    for number, (rows, columns) in enumerate(ndimage.find_objects(pieces), 1):
        padded = np.pad(pieces[rows, columns] == number, 1).astype(float)
        outlines: Any = contour_generator(z=padded, fill_type="OuterOffset").filled(0.5, 2)
        for points, starts in zip(*outlines, strict=True):
            rings = np.split(points + np.array([columns.start, rows.start]) - 0.5, starts[1:-1])
            yield [_corners(ring) for ring in rings]


def _corners(ring: np.ndarray) -> np.ndarray:
    """Return a closed ring without the points that lie on a straight line between their neighbours."""
    before, after = ring[:-1] - np.roll(ring[:-1], 1, axis=0), np.diff(ring, axis=0)
    corners = ring[:-1][before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]]
    return np.concatenate([corners, corners[:1]])
