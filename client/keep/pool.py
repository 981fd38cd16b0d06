"""Applies the representative filter to a pool of any size."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from fewfed.client.keep.representative import representatives
from fewfed.common.recipe.schema import Keep

_PART = 5000  # texts filtered together, so that memory is flat and time is linear in the pool


def kept_count(size: int, keep: Keep) -> int:
    return size if keep.rule == "all" else min(size, max(keep.minimum, math.floor(keep.share * size)))


def kept_positions(vectors: Iterator[np.ndarray], size: int, keep: Keep) -> np.ndarray:
    """`vectors` yields one per text of the pool."""
    parts, wanted = math.ceil(size / _PART), kept_count(size, keep)
    kept = []
    for part in range(parts):
        start, end = size * part // parts, size * (part + 1) // parts
        count = wanted * end // size - wanted * start // size
        kept.append(
            start + representatives(np.stack(list(islice(vectors, end - start))), count, keep.neighbours)
        )
    return np.sort(np.concatenate(kept))
