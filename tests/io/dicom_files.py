"""DICOM files as careless writers make them, and DCMTK as a second reader."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from helpers import write_dicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

needs_dcmtk = pytest.mark.skipif(not shutil.which("dcmj2pnm"), reason="DCMTK is not installed")
SYNTAXES = {
    "implicit": uid.ImplicitVRLittleEndian,
    "explicit": uid.ExplicitVRLittleEndian,
    "big": uid.ExplicitVRBigEndian,
}


def dcmtk(*arguments):
    subprocess.run(list(map(str, arguments)), check=True, capture_output=True)


def shown_by_dcmtk(path, *options):
    dcmtk("dcmj2pnm", *options, path, path.with_suffix(".pnm"))
    with Image.open(path.with_suffix(".pnm")) as image:
        return np.array(image.convert("RGB"), int)


def with_frames(path, frames, syntax, like, colours="RGB", **tags):
    """The tags describe the array `like`, unless `tags` say otherwise."""
    file = pydicom.dcmread(write_dicom(path, like, "RGB" if like.ndim == 3 else "MONOCHROME2"))
    file.update({"PhotometricInterpretation": colours, "NumberOfFrames": len(frames), **tags})
    file.add_new("PixelData", "OB", encapsulate([bytes(frame) for frame in frames]))
    file["PixelData"].is_undefined_length = True
    file.file_meta.TransferSyntaxUID = uid.UID(syntax)
    pydicom.dcmwrite(path, file, implicit_vr=False, little_endian=True, force_encoding=True)
    return path


def elements(order="<", **tags):
    """Each value is a VR and its numbers. Those of OW are words, which are written in that byte order."""
    item = pydicom.Dataset()
    for name, (vr, value) in tags.items():
        value = np.array(value, f"{order}u2").tobytes() if vr == "OW" else value
        item.add(pydicom.DataElement(name, vr, value, validation_mode=pydicom.config.IGNORE))
    return item


def in_encoding(path, values, encoding, tags, colours="MONOCHROME2", **plain):
    """`tags` gives the elements for a byte order."""
    file, order = pydicom.dcmread(write_dicom(path, values, colours, **plain)), ">" if encoding == "big" else "<"
    file.update(tags(order))
    file.PixelData = values.astype(values.dtype.newbyteorder(order)).tobytes()
    file.file_meta.TransferSyntaxUID = SYNTAXES[encoding]
    pydicom.dcmwrite(path, file, implicit_vr=encoding == "implicit", little_endian=order == "<", force_encoding=True)
    return path
