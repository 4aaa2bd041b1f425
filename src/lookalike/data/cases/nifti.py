"""NIfTI files, a frame at a time."""

import gzip
import math
import shutil
import tempfile
import threading
import weakref
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from lookalike.data.cases.volume import Volume
from lookalike.data.images.limits import check_size
from lookalike.data.images.reader import VOLUME_SUFFIXES, reading
from lookalike.data.images.tones import Unsupported


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES) and not path.is_dir()


def read_nifti(path: Path) -> tuple[list[Volume], list[str]]:
    """One for each time point or channel, and the file's faults."""
    with reading(path):
        file = _Nifti(path)
        header, (width, height, depth) = file.image.header, (*file.image.shape, 1, 1)[:3]
        check_size(width, height)
        if file.image.get_data_dtype().kind not in "uif":
            raise Unsupported("values: NIfTI with colours or complex numbers")
        places = np.ndindex(file.image.shape[3:])
        volumes = [Volume((width, height, depth), partial(file.frame, place), file.image.affine) for place in places]
        # Channels, unlike time points, may each have a scale of their own.
        if volumes[1:] and (depth == 1 or header.get_xyzt_units()[1] != "unknown"):
            for volume in volumes:
                volume.share_tones(volumes)
        is_oriented = header["qform_code"] or header["sform_code"]
        return volumes, [] if is_oriented else ["it states no orientation, so left and right may be swapped"]


class _Nifti:
    def __init__(self, path: Path) -> None:
        import nibabel

        self._path, self._lock = path, threading.Lock()
        self._stream: IO[bytes] = _inflated(path) if path.suffix.lower() == ".gz" else path.open("rb")
        weakref.finalize(self, self._stream.close)
        is_second = nibabel.Nifti2Header.may_contain_header(self._stream.read(nibabel.Nifti2Header.sizeof_hdr))
        self._stream.seek(0)
        kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
        self.image: Any = kind.from_file_map(kind.make_file_map({"image": self._stream}), mmap=False)  # type: ignore[dict-item]
        values = self.image.dataobj
        if self._stream.seek(0, 2) < values.offset + math.prod(values.shape) * values.dtype.itemsize:
            raise ValueError("it has fewer voxels than its header says")

    def frame(self, later: tuple[int, ...], index: int) -> np.ndarray:
        with self._lock, reading(self._path):
            return np.asarray(self.image.dataobj[(slice(None), slice(None), index, *later)[: self.image.ndim]])


def _inflated(path: Path) -> IO[bytes]:
    """A compressed file can be read only from its start, so it goes to a nameless one."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as its reader)
    try:
        with gzip.open(path) as packed:
            shutil.copyfileobj(packed, file)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file
