"""A file that is written for a volume lies on that volume, in SimpleITK and in NiBabel."""

import nibabel
import numpy as np
import pytest
import SimpleITK
from volumes import AXIAL, as_nifti, body, write_series

from lookalike.data.cases import CaseKind, open_case
from lookalike.data.joining import as_case_input
from lookalike.io.volume_writing import write_on_volume

TILTED = [1, 0, 0, 0, 0.965926, -0.258819]
EVEN, UNEVEN = [0, 3, 6, 9, 12, 15], [0, 2.5, 5, 6.1, 13.6, 21.1]


def written_for(item, path):
    """Write the number of each voxel of the case's volume, and return those numbers as (I, J, K)."""
    volume = open_case(as_case_input(item, CaseKind(whole=True))).volumes[0][1]
    numbers = 1 + np.arange(np.prod(volume.shape), dtype=np.int32).reshape(volume.shape)
    write_on_volume([lambda frame: numbers[:, :, frame]], np.int32, volume, path)
    return numbers


@pytest.mark.parametrize("directions", [AXIAL, TILTED])
@pytest.mark.parametrize("heights", [EVEN, UNEVEN])
def test_each_pixel_of_a_series_finds_its_own_value(tmp_path, directions, heights):
    files = write_series(tmp_path, body(), heights=heights, ImageOrientationPatient=directions)
    numbers = written_for(files, path := tmp_path / "mask.nii.gz")
    in_itk, in_nibabel = SimpleITK.ReadImage(path), nibabel.load(path)
    values = np.asarray(in_nibabel.dataobj)
    assert (values.shape == numbers.shape) == (directions == AXIAL and heights == EVEN)
    for frame, file in enumerate(files):
        slice_ = SimpleITK.ReadImage(file)
        for column, row in ((0, 0), (31, 19), (7, 12)):
            point = slice_.TransformIndexToPhysicalPoint((column, row, 0))
            index = nibabel.affines.apply_affine(np.linalg.inv(in_nibabel.affine), np.multiply(point, [-1, -1, 1]))
            assert in_itk[in_itk.TransformPhysicalPointToIndex(point)] == numbers[column, row, frame]
            assert values[tuple(index.round().astype(int))] == numbers[column, row, frame]


def in_microns(image):
    image.header.set_xyzt_units("micron")


def registered(image):
    image.set_qform(image.affine, "scanner")
    image.set_sform(nibabel.affines.from_matvec(np.eye(3), [20, -15, 9]) @ image.affine, "aligned")


def without_orientation(image):
    image.set_qform(None, 0)
    image.set_sform(None, 0)


@pytest.mark.parametrize("change", [in_microns, registered, without_orientation, "a.nrrd"])
def test_the_file_has_the_geometry_of_its_source(tmp_path, change):
    image, source, path = as_nifti(body(), "ASR"), tmp_path / "a.nii", tmp_path / "mask.nii"
    image.header["descrip"] = "Jane Doe"
    if callable(change):
        change(image)
    nibabel.save(image, source)
    expected = SimpleITK.ReadImage(source)
    if not callable(change):
        SimpleITK.WriteImage(expected, tmp_path / change)
    numbers = written_for(source if callable(change) else tmp_path / change, path)
    found = SimpleITK.ReadImage(path)
    for name in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(found, name)() == pytest.approx(getattr(expected, name)(), abs=1e-6)
    np.testing.assert_allclose(nibabel.load(path).affine, nibabel.load(source).affine, atol=1e-5)
    np.testing.assert_array_equal(nibabel.load(path).dataobj, numbers)
    assert b"Jane" not in path.read_bytes()


def test_the_frames_of_a_cine_lie_along_the_fourth_axis(tmp_path):
    written_for(write_series(tmp_path, body(), heights=[0] * 6), tmp_path / "mask.nii")
    assert nibabel.load(tmp_path / "mask.nii").shape == (32, 20, 1, 6)
