"""Means and spreads from sums that can be pooled without losing a small spread beside a large mean."""

from collections.abc import Sequence

import numpy as np

BASE, DIGITS = 2**40, 8  # room for a billion of the largest float32
_ONE = 2**160  # finer than the smallest
_ROUNDING = 2.0**-24  # of the float32 in which values are read


def spread_sums(values: np.ndarray) -> np.ndarray:
    """[3, columns] of count, mean and summed squared deviation, from [columns, values]. NaN is left out."""
    counts = np.isfinite(values).sum(axis=1)
    means = np.nansum(values, axis=1, dtype=float) / np.maximum(counts, 1)
    return np.stack([counts, means, np.nansum((values - means[:, None]) ** 2, axis=1)])


def pooled(parts: Sequence[np.ndarray]) -> np.ndarray:
    counts, means, squares = np.stack(parts, axis=1)
    mean = (counts * means).sum(axis=0) / np.maximum(counts.sum(axis=0), 1)
    return np.stack([counts.sum(axis=0), mean, (squares + counts * (means - mean) ** 2).sum(axis=0)])


def exact_sums(spread: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From `spread_sums`, each column's count, sum and sum of squares, which add up across devices.

    The sums are fixed-point integers in DIGITS and 2 * DIGITS digits, since floats would lose a timestamp's
    spread beside its mean. Float64 adds the digits of 8,192 devices exactly.
    """
    counts, means, squares = (
        np.array([round(value * unit) for value in row.tolist()], object)
        for row, unit in zip(spread, (1, _ONE, _ONE**2), strict=True)
    )
    return spread[0], _digits(counts * means, DIGITS), _digits(squares + counts * means**2, 2 * DIGITS)


def mean_and_spread(counts: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """[2, columns], from the total of `exact_sums`."""
    count, first, second = _number(np.maximum(counts, 1)[None]), _number(sums), _number(squares)
    variance = np.maximum(count * second - first**2, 0) / (count * _ONE) ** 2
    return np.stack([(first / (count * _ONE)).astype(float), np.sqrt(variance.astype(float))])


def input_scale(counts: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """As a model holds it. A constant channel is never trained, so it gets a spread of 0, which mutes it."""
    mean, spread = mean_and_spread(counts, sums, squares)
    return np.stack([mean, np.where(spread > _ROUNDING * abs(mean), spread, 0)]).astype(np.float32)


def _digits(numbers: np.ndarray, count: int) -> np.ndarray:
    return np.array([np.sign(numbers) * (abs(numbers) // BASE**at % BASE) for at in range(count)], float)


def _number(digits: np.ndarray) -> np.ndarray:
    return np.sum([np.array(list(map(int, row)), object) * BASE**at for at, row in enumerate(digits)], axis=0)
