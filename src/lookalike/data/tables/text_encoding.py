"""A text file's bytes as text."""

import re
from pathlib import Path

import chardet

from lookalike.errors import LookalikeError, some_of

Doubt = tuple[str, list[str]]
"""A warning's text and names."""

# A table has too few accented letters to tell legacy code pages apart: any further one costs Windows-1252 files.
_ENCODINGS = {
    "ascii": None,
    "utf-8": None,
    "utf-8-sig": None,
    "utf-16": "UTF-16",
    "utf-16-le": "UTF-16",
    "utf-16-be": "UTF-16",
    "utf-32": "UTF-32",
    "cp1252": "Windows-1252",
}


def decoded(path: Path) -> tuple[str, Doubt | None]:
    """The text and, unless it is UTF-8, a warning that names the encoding."""
    data = path.read_bytes()
    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, no_match_encoding=None, compat_names=False
    )["encoding"]
    try:
        # chardet names none for a short text with a control character, such as the Ctrl-Z that ends a DOS file.
        text = data.decode(encoding := encoding or "utf-8")
    except UnicodeError as error:
        raise LookalikeError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as 'CSV UTF-8' or as .xlsx."
        ) from error
    if not (name := _ENCODINGS[encoding]) or (encoding == "cp1252" and text.isascii()):
        return text, None
    doubt = f"This file is not UTF-8, and is read as {name}."
    if encoding == "cp1252":
        letters = some_of(dict.fromkeys(re.findall(r"[^\x00-\x7f]", text)), limit=12)
        doubt = f"Read as {name}, a file has the characters {letters}. If they are wrong, save it as 'CSV UTF-8'."
    return text, (doubt, [path.name])
