"""Images as cells: from a file or its bytes to a small, upright picture, stored as text.

A stored picture is a `data:` URI of its thumbnail, which models of format 1 read. Where that leaves something
out, a parameter of the URI holds the whole picture too.
"""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import Image

from fewfed.common.errors import InputError
from fewfed.common.files import located
from fewfed.common.portable import pixels
from fewfed.common.portable.reading import Reading

EMBEDDED = "data:image;base64,"  # how a cell starts that holds an image rather than its path
_WHOLE = "data:image;whole="
MOST_PIXELS = 150_000_000
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")


class BrokenPictureError(Exception):
    """Its text says why."""


def embedded(content: bytes) -> str:
    return EMBEDDED + base64.b64encode(content).decode()


def is_embedded(cell: str) -> bool:
    return cell.startswith("data:image")


def picture_path(cell: str, folder: Path) -> Path:
    return located(cell.replace("\\", "/"), folder)


def stored_picture(cell: str, folder: Path) -> str:
    """From a cell that holds an image, or its path relative to `folder`. Transparency becomes white."""
    if not cell:
        raise BrokenPictureError("its cell is empty")
    try:
        # Given a path, Pillow maps the file into memory, and scrambles a turned TIFF.
        source = _opened(cell) if is_embedded(cell) else picture_path(cell, folder).open("rb")
        with source, Image.open(source, formats=pixels.FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            more, small = pixels.exceeds_thumbnail(image), embedded(pixels.thumbnail(image))
            if not more:
                return small
            # A JPEG decodes at the size first asked for.
            with Image.open(source, formats=pixels.FORMATS) as again:
                return _WHOLE + base64.b64encode(pixels.whole(again)).decode() + small[small.index(";") :]
    except Image.DecompressionBombError:
        raise BrokenPictureError(f"it has more than {MOST_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not a JPEG, PNG or similar image"
        raise BrokenPictureError(reason) from None


def bytes_of(image: Image.Image) -> bytes:
    try:
        pixels.upright(image).save(content := io.BytesIO(), "TIFF" if pixels.is_deep(image) else "PPM")
    except (OSError, ValueError) as error:
        raise InputError(f"A Pillow image could not be read: {error}. Give its path or bytes.") from None
    return content.getvalue()


def pixels_of(stored: str, side: int, reading: Reading) -> np.ndarray:
    if reading.resize and stored.startswith(_WHOLE):
        return pixels.square(base64.b64decode(stored[len(_WHOLE) : stored.rindex(";")]), side, reading)
    return pixels.square(_opened(stored).getvalue(), side, reading)


def thumbnail_of(cell: str) -> str:
    """A stored picture as format 1 stored it. Any other cell is returned as it is."""
    return EMBEDDED + cell.partition(",")[2] if cell.startswith(_WHOLE) else cell


def for_browser(stored: str, *, whole: bool) -> str:
    """A `data:` URI that a browser can show, of all of the picture or of its thumbnail."""
    has_whole = whole and stored.startswith(_WHOLE)
    encoded = stored[len(_WHOLE) : stored.rindex(";")] if has_whole else stored.partition(",")[2]
    with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=pixels.FORMATS) as image:
        if image.format == "JPEG":
            return f"data:image/jpeg;base64,{encoded}"
        image.save(content := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"


def noise_picture() -> str:
    noise = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    return embedded(pixels.thumbnail(Image.fromarray(noise)))


def _opened(cell: str) -> io.BytesIO:
    return io.BytesIO(base64.b64decode(cell.partition(",")[2]))
