"""FeS's representative filter: the examples that most others have as a neighbour, and that differ."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from fewfed.common.recipe.schema import Keep

_PART = 5000  # texts filtered together, so that memory is flat and time is linear in the pool
_ROWS_AT_ONCE = 256  # of the similarity matrix, which is never held whole


def kept_count(size: int, keep: Keep) -> int:
    return size if keep.rule == "all" else min(size, max(keep.minimum, math.floor(keep.share * size)))


def kept_positions(vectors: Iterator[np.ndarray], size: int, keep: Keep) -> np.ndarray:
    """`vectors` yields one per text of the pool."""
    parts, wanted = math.ceil(size / _PART), kept_count(size, keep)
    kept = []
    for part in range(parts):
        start, end = size * part // parts, size * (part + 1) // parts
        count = wanted * end // size - wanted * start // size
        stacked = np.stack(list(islice(vectors, end - start)))
        kept.append(start + representatives(stacked, count, keep.neighbours))
    return np.sort(np.concatenate(kept))


def nearest(vectors: np.ndarray, count: int) -> np.ndarray:
    """Each row's `count` nearest others by cosine: [rows, count]."""
    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    neighbours = np.empty((len(unit), count), np.int64)
    for start in range(0, len(unit), _ROWS_AT_ONCE):
        distances = -(unit[start : start + _ROWS_AT_ONCE] @ unit.T)
        np.fill_diagonal(distances[:, start:], np.inf)
        neighbours[start : start + _ROWS_AT_ONCE] = np.argpartition(distances, count - 1, axis=1)[:, :count]
    return neighbours


def votes(neighbours: np.ndarray, chosen: np.ndarray, discount: float) -> np.ndarray:
    """Each example votes for its neighbours, `discount` times less for each of them already chosen.

    Votes are summed afresh for every pick: they span too many orders of magnitude to update by subtraction.
    """
    strength = discount ** -chosen[neighbours].sum(axis=1, dtype=float)
    return np.bincount(neighbours.ravel(), np.repeat(strength, neighbours.shape[1]), len(neighbours))


def representatives(
    vectors: np.ndarray, count: int, neighbours: int = 150, discount: float = 10
) -> np.ndarray:
    """Positions of `count` rows, in the order picked. Ties go to the lowest."""
    if count >= len(vectors):
        return np.arange(len(vectors))
    # With neighbourhoods as large as the pool, every example would get the same votes.
    graph = nearest(vectors - vectors.mean(axis=0), max(1, min(neighbours, len(vectors) // 4)))
    chosen, picks = np.zeros(len(vectors), bool), []
    for _ in range(count):
        picks.append(int(np.where(chosen, -1, votes(graph, chosen, discount)).argmax()))
        chosen[picks[-1]] = True
    return np.array(picks, np.int64)
