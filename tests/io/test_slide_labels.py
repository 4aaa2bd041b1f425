"""Slides are recognised by their content, and their labels are never read."""

import sys

import numpy as np
import pytest
import tifffile
from helpers import write_dicom
from pydicom import Dataset, dcmread, uid

import lookalike
from lookalike.api.images import as_case_inputs
from lookalike.data.cases import CaseKind, as_case_files, open_case
from lookalike.data.reading import read_dataset
from lookalike.data.settings import DataSettings
from lookalike.errors import LookalikeError
from lookalike.io.faults import MOST_TILES
from lookalike.io.frames import is_slide
from lookalike.io.reader import UnreadableImage

STAIN, LABEL = (200, 60, 160), (0, 255, 0)


def filled(colour, *shape):
    values = np.full((*shape, 3), colour, np.uint8)
    values[..., ::2, :, 0] += 20
    return values


def write_level(path, flavour, side, series, is_complete=True):
    frames = filled(STAIN if flavour == "VOLUME" else LABEL, (side // 64) ** 2, 64, 64)
    tags = {"ImageType": ["ORIGINAL", "PRIMARY", flavour, "NONE"], "Modality": "SM", "SeriesInstanceUID": series}
    if is_complete:
        tags |= {"TotalPixelMatrixColumns": side, "TotalPixelMatrixRows": side, "NumberOfFrames": len(frames)}
        tags |= {"DimensionOrganizationType": "TILED_FULL", "OpticalPathSequence": [Dataset()]}
    file = dcmread(write_dicom(path, frames.squeeze(), "RGB", **tags))
    file.SOPClassUID = file.file_meta.MediaStorageSOPClassUID = uid.VLWholeSlideMicroscopyImageStorage
    file.save_as(path)


def write_dicom_slide(folder, series="1.2.3", has_sound_label=True):
    write_level(folder / f"{series}_a.dcm", "LABEL", 64, series, has_sound_label)
    write_level(folder / f"{series}_b.dcm", "VOLUME", 64, series)
    write_level(folder / f"{series}_c.dcm", "VOLUME", 128, series)
    write_level(folder / f"{series}_d.dcm", "OVERVIEW", 64, series)
    write_level(folder / f"{series}_e.dcm", "THUMBNAIL", 64, series)
    return sorted(folder.glob(f"{series}_*"))


def write_ventana(path):
    xmp = b'<iScan Magnification="20" ScanRes="0.5" Z-layers="1"/>'
    with tifffile.TiffWriter(path) as file:
        options = {"description": "Label Image", "metadata": None, "extratags": [(700, "B", len(xmp), xmp)]}
        file.write(filled(LABEL, 64, 64), **options)
        file.write(filled(STAIN, 128, 128), tile=(64, 64), description="level=0 mag=20 quality=90", metadata=None)
    return path


def shown(items):
    images = [np.asarray(part.read(None)) for item in items for part in open_case(as_case_files(item)).parts]
    assert all((image[..., 1] == STAIN[1]).all() for image in images)
    return len(images)


def items_in(source, **options):
    return read_dataset(DataSettings(source=str(source), tile_size=64, **options), labelled=False).inputs()


@pytest.mark.parametrize("has_sound_label", [True, False])
@pytest.mark.parametrize("case", [None, "series", "folder"])
def test_dicom_slides_give_the_tiles_of_their_scans_once(tmp_path, case, has_sound_label):
    pytest.importorskip("openslide")
    for series in ("1.2.3", "1.2.4"):
        write_dicom_slide(tmp_path, series, has_sound_label)
    assert shown(items_in(tmp_path, case=case)) == 8


def test_a_table_or_a_list_of_a_slides_files_gives_its_tiles_once(tmp_path):
    pytest.importorskip("openslide")
    files = write_dicom_slide(tmp_path)
    (tmp_path / "table.csv").write_text("\n".join(["path", *(file.name for file in files)]))
    assert shown(items_in(tmp_path / "table.csv")) == shown(as_case_inputs([files], CaseKind(tile_size=64))) == 4


@pytest.mark.parametrize("whole", [False, True])
def test_the_side_pictures_of_a_dicom_slide_are_refused_however_they_arrive(tmp_path, whole):
    label, _, _, overview, thumbnail = write_dicom_slide(tmp_path)
    for path in (label, overview, thumbnail):
        with pytest.raises(UnreadableImage, match="label or overview"):
            lookalike.read_image(path)
        for item in as_case_inputs([path, path.read_bytes()], CaseKind(whole=whole)):
            with pytest.raises(UnreadableImage, match="label or overview"):
                open_case(as_case_files(item))


def test_a_label_image_of_arterial_spin_labelling_is_read(tmp_path):
    tags = {"Modality": "MR", "ImageType": ["ORIGINAL", "PRIMARY", "LABEL"]}
    assert lookalike.read_image(write_dicom(tmp_path / "a.dcm", np.eye(8, dtype=np.uint8), **tags)).shape == (8, 8, 3)


@pytest.mark.parametrize("name", ["a.tif", "a.bif", "a.png", "a.bin", "a"])
def test_a_slide_that_starts_with_its_label_is_a_slide_under_any_name(tmp_path, name):
    pytest.importorskip("openslide")
    path = write_ventana(tmp_path / name)
    assert is_slide(path) and shown(items_in(tmp_path)) == shown(as_case_inputs(path, CaseKind(tile_size=64))) == 4
    with pytest.raises(UnreadableImage, match="whole slide"):
        lookalike.read_image(path)
    with pytest.raises(UnreadableImage, match="whole slide"):
        as_case_inputs(path.read_bytes(), CaseKind())


def test_a_label_that_was_split_from_its_slide_is_refused(tmp_path):
    description = "Aperio Image Library v11.2.1 \nlabel 64x64"
    tifffile.imwrite(tmp_path / "a.tif", filled(LABEL, 64, 64), description=description, metadata=None)
    with pytest.raises(UnreadableImage, match="label or overview"):
        lookalike.read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("write", [write_dicom_slide, lambda folder: write_ventana(folder / "a.tif")])
def test_without_the_extra_a_slide_asks_for_it(tmp_path, monkeypatch, write):
    write(tmp_path)
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(LookalikeError, match="pip install"):
        read_dataset(DataSettings(source=str(tmp_path)), labelled=False)


def test_a_slide_with_too_many_tiles_is_refused(tmp_path, command):
    pytest.importorskip("openslide")
    tiles = (None if number else filled(STAIN, 1024, 1024) for number in range(16 * 16))
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(16384, 16384, 3), dtype=np.uint8, tile=(1024, 1024))
    command("inspect", tmp_path, "--tile-size", 16).refused("1,048,576 tiles", f"{MOST_TILES:,}", "--tile-size")
