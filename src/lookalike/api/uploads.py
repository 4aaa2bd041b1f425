"""Reading an upload as a case of several images: a volume, a multi-frame file, or a ZIP archive of a case's files."""

import zipfile
import zlib
from io import BytesIO
from pathlib import Path, PurePosixPath

from lookalike.data.cases import CaseFiles, CaseKind, as_case_files
from lookalike.data.joining import as_case_input, natural_sort_key
from lookalike.errors import LookalikeError, Message
from lookalike.io.reader import AnyImage, HeldImage

_ZIP_MARK = b"PK\x03\x04"
_DAMAGED = (
    "The ZIP archive is damaged, encrypted or compressed in an unusual way. Unpack it, and choose its files instead."
)


def case_of_upload(content: bytes, kind: CaseKind) -> CaseFiles | None:
    """Return the case that a model of this kind makes of an upload, or None if the upload is a single image."""
    if content.startswith(_ZIP_MARK):
        return as_case_files(as_case_input(_files_in(content), kind))
    upload = HeldImage("upload", content)
    return (
        as_case_files(as_case_input(upload, kind)) if isinstance(as_case_input(upload, CaseKind()), CaseFiles) else None
    )


def unpacked_size(content: bytes) -> int:
    """Return how many bytes the files of a ZIP archive take, or the size of any other upload."""
    if not content.startswith(_ZIP_MARK):
        return len(content)
    try:
        return sum(entry.file_size for entry in zipfile.ZipFile(BytesIO(content)).infolist())
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return len(content)


def _files_in(content: bytes) -> list[AnyImage]:
    """Unpack a ZIP archive into memory, in the order of its files' names and without hidden files."""
    try:
        with zipfile.ZipFile(BytesIO(content)) as archive:
            entries = [
                (name, entry)
                for entry in sorted(archive.infolist(), key=lambda entry: natural_sort_key(Path(entry.filename)))
                if not (entry.is_dir() or (name := PurePosixPath(entry.filename).name or ".").startswith("."))
            ]
            # Only these two methods let `read` stop at the size that the archive states, which the server has checked.
            if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for _, entry in entries):
                raise NotImplementedError
            return [HeldImage(name, archive.open(entry).read(entry.file_size)) for name, entry in entries]
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise LookalikeError(Message(_DAMAGED)) from error
