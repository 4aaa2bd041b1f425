"""A sheet of small images."""

import io
import math

from PIL import Image, ImageDraw, ImageOps

COLUMNS = 6
_CELL, _GAP, _TITLE_HEIGHT = 160, 6, 36


def contact_sheet(images: list[Image.Image], title: str) -> bytes:
    """As a PNG file."""
    pitch = _CELL + _GAP
    sheet = Image.new(
        "RGB", (COLUMNS * pitch + _GAP, _TITLE_HEIGHT + math.ceil(len(images) / COLUMNS) * pitch), "white"
    )
    ImageDraw.Draw(sheet).text((_GAP, _GAP), title, fill="black", font_size=18)
    for index, image in enumerate(images):
        row, column = divmod(index, COLUMNS)
        sheet.paste(
            ImageOps.pad(image, (_CELL, _CELL), color="white"), (_GAP + column * pitch, _TITLE_HEIGHT + row * pitch)
        )
    content = io.BytesIO()
    sheet.save(content, "PNG")
    return content.getvalue()
