"""Measure how much memory the decoding of one large generated file adds to a process. This needs Linux.

`frames` reads one frame of a DICOM file of 1 GB. `deep` reads 16-bit images of 8,900 × 8,900 pixels, from one thread
and from eight.

python benchmarks/decoding_memory.py frames
python benchmarks/decoding_memory.py deep
"""

import argparse
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import tifffile
from pydicom import uid
from pydicom.encaps import encapsulate

from lookalike import read_image
from lookalike.data.views import Views, ViewSettings
from lookalike.io import dicom  # noqa: F401  Imported here, so that it does not count.
from lookalike.io.pictures import read_picture

SIDE, FRAME_SIDE, FRAMES, THREADS = 8900, 1024, 480, 8


def dicom_file(values):
    file = pydicom.Dataset()
    file.SOPClassUID = uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, "MONOCHROME2", 16)
    file.update({"RescaleSlope": 1, "RescaleIntercept": -1024})
    return file


def frames(folder):
    frame = np.random.default_rng(0).integers(2**16, size=(FRAME_SIDE, FRAME_SIDE), dtype="u2")
    file = dicom_file(frame)
    file.NumberOfFrames = FRAMES
    for name, syntax in (
        ("native", uid.ExplicitVRLittleEndian),
        ("deflated", uid.DeflatedExplicitVRLittleEndian),
        ("lossless JPEG", uid.JPEGLosslessSV1),
    ):
        if syntax.is_encapsulated:
            packed = imagecodecs.jpeg8_encode(frame, lossless=True, bitspersample=16)
            file.PixelData = encapsulate([packed] * FRAMES, has_bot=False)
        else:
            file.PixelData = (frame if name == "native" else np.zeros_like(frame)).tobytes() * FRAMES
        file.file_meta.TransferSyntaxUID = syntax
        file.save_as(path := folder / "a.dcm", enforce_file_format=True)
        yield f"{name}, read_image", path, read_image
        yield f"{name}, read_picture", path, picture


def deep(folder):
    grey, path = np.tile(np.arange(SIDE, dtype="u2"), (SIDE, 1)), folder / "a"
    for channels, name in enumerate(("grey", "grey and alpha", "RGB", "RGB and alpha"), 1):
        values = np.dstack([grey] * channels).squeeze()
        path.write_bytes(imagecodecs.png_encode(values, level=1))
        yield f"PNG, {name}", path, picture
        if channels == 1:
            yield f"PNG, {name}, {THREADS} threads", path, in_threads
        if channels != 2:
            tifffile.imwrite(path, values, compression="zlib" if channels == 3 else None)
            yield f"TIFF, {name}", path, picture
    tifffile.imwrite(path, grey.astype("f4"))
    yield "TIFF, float", path, picture
    dicom_file(grey).save_as(path, enforce_file_format=True)
    yield "DICOM, grey", path, picture
    path.write_bytes(imagecodecs.jpeg2k_encode(grey))
    yield "JPEG 2000, grey", path, picture


def picture(path):
    return read_picture(path, Views(ViewSettings(image_size=224)))


def in_threads(path):
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(picture, [path] * THREADS))


def gigabytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def measure(read, path):
    before, started = gigabytes("VmRSS"), time.perf_counter()
    read(path)
    peak = gigabytes("VmHWM")
    return f"adds {peak - before:.2f} GB, {peak:.2f} GB in all, {time.perf_counter() - started:.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["frames", "deep"])
    cases = {"frames": frames, "deep": deep}[parser.parse_args().what]
    with tempfile.TemporaryDirectory() as folder:
        for name, path, read in cases(Path(folder)):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                result = fresh.submit(measure, read, path).result()
            print(f"{name} ({path.stat().st_size / 1e6:,.1f} MB): {result}", flush=True)


if __name__ == "__main__":
    main()
