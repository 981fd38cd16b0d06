"""FixMatch's weak and strong views, as (FL)² uses them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance

from fewfed.common.recipe.schema import View

Operation = Callable[[Image.Image, float], Image.Image]  # at a strength from 0 to 1
_OPERATIONS_AT_ONCE = 3
_ENHANCERS = [ImageEnhance.Brightness, ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Sharpness]
_GREY = 127
_LEVELS, _CHANNEL_STARTS = np.arange(256), np.array([0, 256, 512])


def _enhanced(kind: Any) -> Operation:
    return lambda image, strength: kind(image).enhance(0.05 + 0.9 * strength)


def _moved(entry: int) -> Operation:
    """A shear or a shift, by which entry of the affine map it sets."""

    def move(image: Image.Image, strength: float) -> Image.Image:
        matrix = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]
        matrix[entry] = (0.6 * strength - 0.3) * (image.width if entry in (2, 5) else 1)
        return image.transform(image.size, Image.Transform.AFFINE, matrix)

    return move


def _looked_up(table: Callable[[Image.Image, float], np.ndarray]) -> Operation:
    """By a table of levels, or one per channel. Pillow builds its own in Python, far more slowly."""

    def look_up(image: Image.Image, strength: float) -> Image.Image:
        levels = np.broadcast_to(table(image, strength), (3, 256)).astype(np.uint8)
        return Image.fromarray(levels.take(np.asarray(image) + _CHANNEL_STARTS))

    return look_up


def _stretched(image: Image.Image, _: float) -> np.ndarray:
    low, high = np.array(image.getextrema()).T[..., None]
    return np.where(high > low, (255 * (_LEVELS - low) / np.maximum(high - low, 1)).clip(0, 255), _LEVELS)


def _equalised(image: Image.Image, _: float) -> np.ndarray:
    counts = np.array(image.histogram()).reshape(3, 256)
    return 255 * (counts.cumsum(axis=1) - counts) / (image.width * image.height)


_OPERATIONS: list[Operation] = [
    lambda image, _: image,
    _looked_up(_stretched),
    _looked_up(_equalised),
    _looked_up(lambda _, strength: np.where(256 * strength > _LEVELS, _LEVELS, 255 - _LEVELS)),  # solarise
    _looked_up(lambda _, strength: _LEVELS & -(2 ** int(5 * strength))),  # posterise
    lambda image, strength: image.rotate(60 * strength - 30),
    *map(_enhanced, _ENHANCERS),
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
    crops = (padded[at, top : top + side, left : left + side] for at, (top, left) in enumerate(corners))
    views = np.stack([crop[:, ::step] for crop, step in zip(crops, steps, strict=True)])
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
