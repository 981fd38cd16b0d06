"""From any image to the small, upright picture that models read."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageOps

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]  # none of which starts another program
_STORED_SIDE = 256  # the shorter one; no model here reads more


def shrunk(image: Image.Image) -> bytes:
    """As a file with no metadata. Tiny pictures are kept exactly, and transparency becomes white."""
    image.draft(None, (_STORED_SIDE, _STORED_SIDE))
    picture, content = upright(image), io.BytesIO()
    if (side := min(picture.size)) > _STORED_SIDE or max(picture.size) > 4 * side:
        picture = ImageOps.fit(picture, (min(side, _STORED_SIDE),) * 2)
    picture.info.clear()
    picture.save(content, "PPM" if max(picture.size) <= 64 else "JPEG", quality=95)
    return content.getvalue()


def square(content: bytes, side: int) -> np.ndarray:
    """The middle square, as [side, side, 3] bytes."""
    with Image.open(io.BytesIO(content), formats=FORMATS) as image:
        return np.asarray(ImageOps.fit(image, (side, side)).convert("RGB"))


def upright(image: Image.Image) -> Image.Image:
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
