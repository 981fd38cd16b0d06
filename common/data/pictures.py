"""Images as cells: from a file or its bytes to a small, upright picture, stored as text."""

import base64
import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fewfed.common.errors import InputError
from fewfed.common.files import located

EMBEDDED = "data:image;base64,"  # how a cell starts that holds an image rather than its path
MOST_PIXELS = 150_000_000
_STORED_SIDE = 256  # the shorter one; no model here reads more
_FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]  # none of which starts another program
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm")


class BrokenPictureError(Exception):
    """Its text says why."""


def embedded(content: bytes) -> str:
    return EMBEDDED + base64.b64encode(content).decode()


def is_embedded(cell: str) -> bool:
    return cell.startswith("data:image")


def stored_picture(cell: str, folder: Path) -> str:
    """From a cell that holds an image, or its path relative to `folder`. Transparency becomes white."""
    if not cell:
        raise BrokenPictureError("its cell is empty")
    try:
        # Given a path, Pillow maps the file into memory, and scrambles a turned TIFF.
        source = _opened(cell) if is_embedded(cell) else located(cell.replace("\\", "/"), folder).open("rb")
        with source, Image.open(source, formats=_FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (_STORED_SIDE, _STORED_SIDE))
            picture = _upright(image)
    except Image.DecompressionBombError:
        raise BrokenPictureError(f"it has more than {MOST_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or not a JPEG, PNG or similar image"
        raise BrokenPictureError(reason) from None
    if (side := min(picture.size)) > _STORED_SIDE or max(picture.size) > 4 * side:
        picture = ImageOps.fit(picture, (min(side, _STORED_SIDE),) * 2)
    return _saved(picture)


def bytes_of(image: Image.Image) -> bytes:
    try:
        _upright(image).save(content := io.BytesIO(), "PPM")
    except (OSError, ValueError) as error:
        raise InputError(f"A Pillow image could not be read: {error}. Give its path or bytes.") from None
    return content.getvalue()


def pixels_of(stored: str, side: int) -> np.ndarray:
    """The middle square, as [side, side, 3] bytes."""
    with Image.open(_opened(stored), formats=_FORMATS) as image:
        return np.asarray(ImageOps.fit(image, (side, side)).convert("RGB"))


def noise_picture() -> str:
    return _saved(Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)))


def _opened(cell: str) -> io.BytesIO:
    return io.BytesIO(base64.b64decode(cell.partition(",")[2]))


def _upright(image: Image.Image) -> Image.Image:
    """Only the orientation is handed on, since Pillow cannot rewrite every camera's other tags."""
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    picture = _opaque(image).copy()
    picture.info.clear()
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # deep grey, which `convert` would clip
        values = np.nan_to_num(np.asarray(image, np.float32))
        whites = [65535] if image.mode.startswith("I;16") else [1, 255, 65535]
        white = next((white for white in whites if values.max() <= white), values.max())
        return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "L" else image.convert("RGB")


def _saved(picture: Image.Image) -> str:
    """Tiny pictures are kept exactly. No metadata is kept."""
    content = io.BytesIO()
    picture.info.clear()
    picture.save(content, "PPM" if max(picture.size) <= 64 else "JPEG", quality=95)
    return embedded(content.getvalue())
