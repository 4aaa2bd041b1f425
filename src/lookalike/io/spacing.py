"""The physical size of an image's pixels and of a volume's voxels, where the file states it."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from lookalike.io.reader import PICTURE_SUFFIXES, UnreadableImage, opened, reading
from lookalike.io.slides import Slide, box_of, is_tile
from lookalike.io.volumes import Volume

_CENTIMETRES, _TISSUE_IN_2D = 3, 1


def area_of_image(path: Path, frame: int = 0) -> float | None:
    """Return the area in mm² that a whole DICOM image or a slide's tile shows, or None if its file does not say.

    The spacing of a radiograph's detector is not used, since the anatomy is magnified by an unknown factor there.
    """
    if path.suffix.lower() in PICTURE_SUFFIXES:
        return None
    from lookalike.io.dicom.file import read_tags
    from lookalike.io.dicom.grey import tags_of_frame

    with suppress(UnreadableImage), reading(path):
        if is_tile(path) and (box := box_of(path)):
            return (microns * (box[2] - box[0]) / 1000) ** 2 if (microns := Slide(path.parent).microns) else None
        with opened(path) as stream:
            tags = read_tags(stream).tags
            pixels = int(tags.Rows) * int(tags.Columns)
            if spacing := tags_of_frame(tags, frame, "PixelMeasures").get("PixelSpacing"):
                return pixels * float(spacing[0]) * float(spacing[1]) or None
            areas = {
                abs(100 * region.PhysicalDeltaX * region.PhysicalDeltaY)
                for region in tags.get("SequenceOfUltrasoundRegions") or ()
                if region.RegionSpatialFormat == _TISSUE_IN_2D
                and region.PhysicalUnitsXDirection == region.PhysicalUnitsYDirection == _CENTIMETRES
            }
            return pixels * areas.pop() or None if len(areas) == 1 else None
    return None


def voxel_sizes(volume: Volume) -> tuple[str, np.ndarray] | None:
    """Return `volume_mm3` and the size of a voxel in each stored frame (K,), or None if the volume states no spacing.

    A single slice or a loop has no thickness, and gives `area_mm2` and the area of a pixel.
    """
    if volume.affine is None or not volume.states_spacing:
        return None
    normal = np.cross(volume.affine[:3, 0], volume.affine[:3, 1])
    if volume.shape[2] == 1 or not volume.is_spatial:
        return "area_mm2", np.full(volume.shape[2], np.linalg.norm(normal))
    if volume.origins is None:
        return "volume_mm3", np.full(volume.shape[2], abs(normal @ volume.affine[:3, 2]))
    # Each slice of a series reaches halfway to its neighbours, which allows for a tilted gantry and uneven spacing.
    return "volume_mm3", np.abs(np.gradient(volume.origins @ normal))
