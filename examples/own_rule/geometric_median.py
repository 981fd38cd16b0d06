"""The point with the least summed distance to the devices' updates, by Weiszfeld's iteration."""

from collections.abc import Sequence

import numpy as np


def merge(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    points = np.stack(list(vectors))
    middle = np.average(points, axis=0, weights=shares)
    for _ in range(20):
        distances = np.linalg.norm(points - middle, axis=1)
        middle = np.average(points, axis=0, weights=np.divide(shares, distances + 1e-9))
    return middle
