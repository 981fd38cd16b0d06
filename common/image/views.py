"""FixMatch's weak and strong views, as (FL)² uses them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from fewfed.common.recipe.schema import View

Operation = Callable[[Image.Image, float], Image.Image]  # at a strength from 0 to 1
_OPERATIONS_AT_ONCE = 3
_GREY = 127


def _enhanced(kind: Any) -> Operation:
    return lambda image, strength: kind(image).enhance(0.05 + 0.9 * strength)


def _moved(entry: int) -> Operation:
    """A shear or a shift, by which entry of the affine map it sets."""

    def move(image: Image.Image, strength: float) -> Image.Image:
        matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        matrix[entry] = (0.6 * strength - 0.3) * (image.width if entry in (2, 5) else 1)
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    return move


def _looked_up(table: Callable[[np.ndarray, float], np.ndarray]) -> Operation:
    """Pillow's own solarise and posterise build their tables in Python, which costs more than the image."""
    return lambda image, strength: Image.fromarray(table(np.asarray(image), strength))


_OPERATIONS: list[Operation] = [
    lambda image, _: image,
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    _looked_up(lambda pixels, strength: np.where(pixels < 256 * strength, pixels, 255 - pixels)),
    _looked_up(lambda pixels, strength: pixels & (256 - 2 ** int(5 * strength))),
    lambda image, strength: image.rotate(60 * strength - 30),
    *map(
        _enhanced,
        [ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness],
    ),
    *map(_moved, [1, 2, 3, 5]),
]


def viewed(pixels: np.ndarray, view: View, random: np.random.Generator, *, flip: bool) -> np.ndarray:
    """Of [images, side, side, 3] bytes. Weak: a shift of up to an eighth, and a mirror half the time.

    Strong: that, then three random operations at random strengths, and a grey square of up to half the side.
    """
    if view == "none":
        return pixels
    count, side = pixels.shape[:2]
    pad = side // 8
    padded = np.pad(pixels, [(0, 0), (pad, pad), (pad, pad), (0, 0)], mode="reflect")
    corners = random.integers(2 * pad + 1, size=(count, 2)).tolist()
    steps = np.where((random.random(count) < 0.5) & flip, -1, 1).tolist()
    views = np.stack(
        [
            image[top : top + side, left : left + side][:, ::step]
            for image, (top, left), step in zip(padded, corners, steps, strict=True)
        ]
    )
    if view == "strong":
        chosen = random.integers(len(_OPERATIONS), size=(count, _OPERATIONS_AT_ONCE)).tolist()
        strengths = random.random((count, _OPERATIONS_AT_ONCE)).tolist()
        squares = (random.random((count, 3)) * [side, side, side / 4]).astype(int).tolist()
        for at, (row, column, reach) in enumerate(squares):
            image = Image.fromarray(views[at])
            for operation, strength in zip(chosen[at], strengths[at], strict=True):
                image = _OPERATIONS[operation](image, strength)
            views[at] = image
            views[at, max(0, row - reach) : row + reach, max(0, column - reach) : column + reach] = _GREY
    return views
