"""Reading a Siemens mosaic, which holds all slices of a volume side by side in one picture.

Only private tags say how many slices there are, where they lie and in which order. dcm2niix knows those tags.
"""

import subprocess
import tempfile
from functools import lru_cache
from pathlib import Path

import numpy as np

from lookalike.io.faults import using_temporary_folder
from lookalike.io.pictures import stamp
from lookalike.io.raster import Unsupported
from lookalike.io.reader import Source, reading
from lookalike.io.volumes import Volume

# Ignore the user's saved settings, read one file, and write neither a sidecar nor a compressed file.
_OPTIONS = "-g", "i", "-s", "y", "-b", "n", "-z", "n", "-f", "volume"
_MOST_SECONDS, _MOSAICS_IN_MEMORY = 60, 8


def read_mosaic(path: Path, source: Source, sequence: str) -> Volume:
    """Return a mosaic's volume. Its values are unpacked again when needed, since a case may have many mosaics."""
    version = tuple(stamp(source)) if isinstance(source, Path) else ()

    def frame(index: int) -> np.ndarray:
        with reading(path):
            return _unpack(source, version)[0][:, :, index]

    values, affine = _unpack(source, version)
    return Volume(values.shape, frame, affine, unit="arbitrary", sequence=sequence)


@lru_cache(_MOSAICS_IN_MEMORY)
def _unpack(source: Source, version: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return a mosaic's values, as (I, J, K), and their affine. `version` changes whenever the file does."""
    import dcm2niix
    import nibabel

    content = source.read_bytes() if isinstance(source, Path) else source
    with tempfile.TemporaryDirectory() as folder:
        with using_temporary_folder():
            (copy := Path(folder, "mosaic.dcm")).write_bytes(content)
        subprocess.run([dcm2niix.bin, *_OPTIONS, "-o", folder, copy], capture_output=True, timeout=_MOST_SECONDS)
        for file in sorted(Path(folder).glob("*.nii"))[:1]:
            image = nibabel.Nifti1Image.from_bytes(file.read_bytes())
            if image.ndim == 3 and image.shape[2] > 1:
                return np.asarray(image.dataobj), image.affine
    raise Unsupported(
        "mosaic: dcm2niix cannot unpack this Siemens mosaic. If an anonymiser removed its private tags, export it again"
    )
