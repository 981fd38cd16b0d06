"""Means and spreads from sums that can be pooled without losing a small spread beside a large mean."""

from collections.abc import Sequence

import numpy as np


def spread_sums(values: np.ndarray) -> np.ndarray:
    """[3, columns] of count, mean and summed squared deviation, from [columns, values]. NaN is left out."""
    counts = np.isfinite(values).sum(axis=1)
    means = np.nansum(values, axis=1, dtype=float) / np.maximum(counts, 1)
    return np.stack([counts, means, np.nansum((values - means[:, None]) ** 2, axis=1)])


def pooled(parts: Sequence[np.ndarray]) -> np.ndarray:
    counts, means, squares = np.stack(parts, axis=1)
    mean = (counts * means).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    return np.stack([counts.sum(axis=0), mean, (squares + counts * (means - mean) ** 2).sum(axis=0)])
