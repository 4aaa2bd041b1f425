"""NIfTI files, a frame at a time."""

import gzip
import math
import threading
import weakref
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from lookalike.data.cases.volume import Volume
from lookalike.data.images.faults import temporary_copy
from lookalike.data.images.limits import check_slices
from lookalike.data.images.reader import VOLUME_SUFFIXES, reading
from lookalike.data.images.tones import Unsupported


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(VOLUME_SUFFIXES) and not path.is_dir()


def read_nifti(path: Path) -> tuple[list[Volume], list[str]]:
    """One for each time point or channel, and the file's faults."""
    with reading(path):
        file = _Nifti(path)
        header, (width, height, depth) = file.image.header, (*file.image.shape, 1, 1)[:3]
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
        is_packed = path.suffix.lower() == ".gz"
        with gzip.open(path) if is_packed else path.open("rb") as stream:
            is_second = nibabel.Nifti2Header.may_contain_header(stream.read(nibabel.Nifti2Header.sizeof_hdr))
            kind = nibabel.Nifti2Image if is_second else nibabel.Nifti1Image
            stream.seek(0)
            header = kind.header_class(stream.read(kind.header_class.sizeof_hdr))
            shape: tuple[int, ...] = (*header.get_data_shape(), 1, 1)
            check_slices(path, math.prod(shape[2:]), (shape[0], shape[1]))
            stream.seek(0)
            # A compressed file can be read only from its start.
            self._stream: IO[bytes] = temporary_copy(stream) if is_packed else path.open("rb")
        weakref.finalize(self, self._stream.close)
        self.image: Any = kind.from_file_map(kind.make_file_map({"image": self._stream}), mmap=False)  # type: ignore[dict-item]
        values = self.image.dataobj
        if self._stream.seek(0, 2) < values.offset + math.prod(values.shape) * values.dtype.itemsize:
            raise ValueError("it has fewer voxels than its header says")

    def frame(self, later: tuple[int, ...], index: int) -> np.ndarray:
        with self._lock, reading(self._path):
            return np.asarray(self.image.dataobj[(slice(None), slice(None), index, *later)[: self.image.ndim]])
