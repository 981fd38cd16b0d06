"""The device half of learning which rows are usual: sums, in memory that does not grow with the rows."""

from collections.abc import Iterable

import numpy as np

from fewfed.common.portable.familiar import charges, squared_distances, whitened
from fewfed.common.portable.head import apply_head
from fewfed.common.protocol.familiar import EDGES, Histogram, RawClassSums
from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats.moments import Block

_LEAST_LEFT = 1e-3  # of a direction's variance without one row, which matters only if it was never summed


def raw_class_sums(model: Arrays, blocks: Iterable[Block], classes: int, width: int) -> RawClassSums:
    counts, sums, zeros = np.zeros(classes), np.zeros((classes, width)), np.zeros(width)
    for block in blocks:
        own = _classes_of(model, block, classes)
        np.add.at(counts, own, 1)
        np.add.at(sums, own, block.x.astype(float))
        zeros += (block.x == 0).sum(axis=0)
    return RawClassSums(counts=counts, sums=sums, zeros=zeros)


def distance_histogram(model: Arrays, blocks: Iterable[Block], counts: np.ndarray) -> Histogram:
    found = np.zeros(len(EDGES))
    for block in blocks:
        distances = left_out_distances(model, block.x, _classes_of(model, block, len(counts)), counts)
        np.add.at(found, np.searchsorted(EDGES[:-1], distances), 1)
    return Histogram(counts=found)


def left_out_distances(model: Arrays, x: np.ndarray, own: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """What each row's distance would be had it not been summed into class `own`.

    Where rows are few beside the features, each has stretched the covariance its own way, and would look far
    nearer than a new one. Taking it out changes one mean, and the covariance by rank one (Sherman-Morrison).
    """
    rows, means, size = whitened(model, x), model["usual_means"], counts[own]
    place = (np.cumsum(counts > 0) - 1)[own]  # an empty class has no mean
    residuals = (rows - means[place]) * (size > 0)[:, None]
    stretch = size / np.maximum(size - 1, 1)
    weight = stretch * x.shape[1] / counts.sum()  # whitening also divides distances by the width
    gain = weight / np.maximum(1 - weight * (residuals**2).sum(axis=1), _LEAST_LEFT)
    along = (rows * residuals).sum(axis=1, keepdims=True) - residuals @ means.T
    distances = squared_distances(rows, means) + gain[:, None] * along**2
    at = np.flatnonzero(size)
    distances[at, place[at]] = np.where(size[at] > 1, distances[at, place[at]] * stretch[at] ** 2, np.inf)
    return distances.min(axis=1) + charges(model, x)


def _classes_of(model: Arrays, block: Block, classes: int) -> np.ndarray:
    prior = np.zeros((len(block.x), classes)) if block.z is None else block.z
    return np.where(block.gold >= 0, block.gold, apply_head(model, prior, block.x).argmax(axis=1))
