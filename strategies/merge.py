"""The arithmetic of combining updates."""

from collections.abc import Sequence

import numpy as np


def weighted_mean(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """Summed in the order given, in float64."""
    total = np.zeros(vectors[0].shape)
    for vector, share in zip(vectors, shares, strict=True):
        total += vector * np.float64(share)
    return (total / sum(shares)).astype(vectors[0].dtype)
