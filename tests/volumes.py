"""A small volume with no symmetry, as DICOM files and as NIfTI."""

import nibabel
import numpy as np
from helpers import write_dicom
from scipy.ndimage import gaussian_filter

AXIAL, CORONAL = [1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, -1]
SPACING = 0.5, 1.0, 3.0
"""The distances between columns, between rows and between slices, in millimetres."""


def body(seed=0, slices=6):
    """Return the volume in Hounsfield units, with the shape (slices, rows, columns)."""
    smooth = gaussian_filter(np.random.default_rng(seed).normal(size=(slices, 20, 32)), 1.5)
    return (4000 * smooth).astype(np.int16)


def write_series(folder, values, names=None, heights=None, uid="1.2.3", **tags):
    heights = SPACING[2] * np.arange(len(values)) if heights is None else heights
    shared = {"SeriesInstanceUID": uid, "ImageOrientationPatient": AXIAL, "PixelSpacing": [SPACING[1], SPACING[0]]}
    return [
        write_dicom(
            folder / f"{name}.dcm",
            (one + 2000).astype(np.uint16),
            **shared
            | {"RescaleIntercept": -2000, "RescaleSlope": 1, "ImagePositionPatient": [0, 0, float(height)]}
            | tags,
        )
        for name, one, height in zip(range(len(values)) if names is None else names, values, heights, strict=True)
    ]


def write_series_for_segments(folder, values, heights=None):
    """Write a CT series with the further tags that a DICOM segmentation refers to."""
    tags = {"StudyInstanceUID": "1.2.4", "FrameOfReferenceUID": "1.2.5", "SliceThickness": SPACING[2], "Modality": "CT"}
    return write_series(folder, values, heights=heights, **tags)


def as_nifti(values, codes="LPS"):
    image = nibabel.Nifti1Image(values.T, np.diag([-SPACING[0], -SPACING[1], SPACING[2], 1]))
    turn = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("LPS", codes)))
    return image.as_reoriented(turn)


def write_studies(folder, count=20):
    """Write studies of two sequences into two folders of classes. The class says which sequence is the smoother."""
    rng = np.random.default_rng(0)
    for number in range(count):
        (study := folder / "ab"[number % 2] / f"study{number}").mkdir(parents=True)
        for sequence, sigma in zip(("t1", "t2"), np.roll((1, 2), number), strict=True):
            values = gaussian_filter(rng.normal(size=(16, 20, 18)), sigma).astype(np.float32)
            nibabel.Nifti1Image(values, np.diag([-1.0, 1, 1, 1])).to_filename(study / f"scan_{sequence}.nii")
    return folder
