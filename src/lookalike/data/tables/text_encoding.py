"""Decoding the bytes of a text file."""

import codecs
import re
from pathlib import Path

import chardet

from lookalike.errors import LookalikeError, some_of

Doubt = tuple[str, list[str]]
"""A warning about how a file was read: its text, and the names that it concerns."""


def decoded(path: Path) -> tuple[str, Doubt | None]:
    """Return the file's text. Unless the file is UTF-8, also return a warning that names its encoding."""
    data = path.read_bytes()
    encoding = chardet.detect(
        data.replace(b"\x1a", b" "),  # DOS programs end a text with Ctrl-Z, which chardet counts as binary data.
        max_bytes=len(data) + 1,
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        no_match_encoding=None,
    )["encoding"]
    if not encoding:
        raise LookalikeError(f"{path} is not text in a known encoding. Save it as 'CSV UTF-8' or as .xlsx.")
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        raise LookalikeError(f"{path} is not valid {encoding} text. Save it as 'CSV UTF-8' or as .xlsx.") from error
    if data.removeprefix(codecs.BOM_UTF8) == text.encode():
        return text, None
    warning = f"This file is not UTF-8, and was read as {encoding.replace('utf', 'UTF')}."
    if characters := some_of(dict.fromkeys(re.findall(r"[^\x00-\x7f]", text)), limit=12):
        warning += f" It then has the characters {characters}. If they are wrong, save the file as 'CSV UTF-8'."
    return text, (warning, [path.name])
