"""From any image to the small, upright picture that models read."""

import io

import numpy as np
from PIL import ExifTags, Image, ImageOps

from .reading import Reading

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM"]  # none of which starts another program
_THUMBNAIL_SIDE = 256
_WHOLE_SIDES = 384, 3072  # at most: the shorter, and the longer
_EXACT_SIDE = 64


def thumbnail(image: Image.Image) -> bytes:
    """A small picture as it is, or the middle square of a larger one. Transparency becomes white."""
    image.draft(None, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    picture = upright(image)
    picture = Image.fromarray(_levels(picture)) if is_deep(picture) else picture
    if _is_large(picture):
        picture = ImageOps.fit(picture, (min(*picture.size, _THUMBNAIL_SIDE),) * 2)
    return _saved(picture)


def exceeds_thumbnail(image: Image.Image) -> bool:
    """Whether its thumbnail loses its sides, its detail or its contrast."""
    return _is_large(image) or is_deep(image)


def whole(image: Image.Image) -> bytes:
    """All of the picture, large enough for any model here."""
    shorter, longer = _WHOLE_SIDES
    image.draft(None, (shorter, shorter))
    picture = upright(image)
    picture = _stretched(picture) if is_deep(picture) else picture
    if (scale := min(shorter / min(picture.size), longer / max(picture.size))) < 1:
        width, height = (max(1, round(side * scale)) for side in picture.size)
        picture = picture.resize((width, height), reducing_gap=3)
    return _saved(picture)


def square(content: bytes, side: int, reading: Reading) -> np.ndarray:
    """The part that a model reads, as [side, side, 3] bytes."""
    with Image.open(io.BytesIO(content), formats=FORMATS) as image:
        if not (resize := reading.resize):
            return np.asarray(ImageOps.fit(image, (side, side)).convert("RGB"))
        scaled = (each * resize // min(image.size) for each in image.size)
        width, height = (resize, resize) if reading.squeeze else scaled
        left, top = (width - side) // 2, (height - side) // 2
        across, down = image.width / width, image.height / height
        right, bottom = min((left + side) * across, image.width), min((top + side) * down, image.height)
        box = left * across, top * down, right, bottom
        return np.asarray(image.resize((side, side), reading.resample, box).convert("RGB"))


def upright(image: Image.Image) -> Image.Image:
    """Only the orientation is handed on, since Pillow cannot rewrite every camera's other tags."""
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    picture = _opaque(image).copy()
    picture.info.clear()
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def is_deep(image: Image.Image) -> bool:
    """Grey of more than 8 bits, which `convert` would clip."""
    return image.mode.startswith(("I", "F"))


def _is_large(image: Image.Image) -> bool:
    return min(image.size) > _THUMBNAIL_SIDE or max(image.size) > 4 * min(image.size)


def _saved(picture: Image.Image) -> bytes:
    """With no metadata. Tiny pictures are kept exactly."""
    picture.info.clear()
    picture.save(content := io.BytesIO(), "PPM" if max(picture.size) <= _EXACT_SIDE else "JPEG", quality=95)
    return content.getvalue()


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data and not is_deep(image):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "L" or is_deep(image) else image.convert("RGB")


def _levels(deep: Image.Image) -> np.ndarray:
    """As bytes, on the scale of its type."""
    values = np.nan_to_num(np.asarray(deep, np.float32))
    whites = [65535] if deep.mode.startswith("I;16") else [1, 255, 65535]
    white = next((white for white in whites if values.max() <= white), values.max())
    return (values.clip(0) * (255 / white)).round().astype(np.uint8)


def _stretched(deep: Image.Image) -> Image.Image:
    """Red and green span the picture's own range. Blue keeps its level, which may tell classes apart.

    Sensors write 0 or 65535 where they have no reading, so those do not count towards the range.
    """
    values, levels = np.asarray(deep, np.float32), _levels(deep)
    read = values[np.isfinite(values) & (values != 0) & (values != 65535)]
    if not read.size or (low := read.min()) == (high := read.max()):
        return Image.fromarray(levels)
    shares = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    contrast = (255 * shares).round().astype(np.uint8)
    return Image.fromarray(np.dstack([contrast, contrast, levels]))
