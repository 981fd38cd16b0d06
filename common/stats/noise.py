"""The discrete Gaussian, by the rejection sampler of Canonne, Kamath and Steinke (2020), on whole arrays.

It uses only integers, since the last bits of floating-point noise can betray what it was added to.
"""

import secrets

import numpy as np

MOST_DEVIATION = 2**26
_FAR = 2**31  # Its square fits 64 bits. A draw so far out is kept with a chance below e^-500.


def discrete_gaussian(deviation: int, count: int) -> np.ndarray:
    """Integers whose chances follow exp(-x² / (2 deviation²)), from the system's randomness."""
    if not 1 <= deviation <= MOST_DEVIATION:
        raise ValueError(f"a deviation must be from 1 to {MOST_DEVIATION}")
    drawn = np.empty(0, np.int64)
    while len(drawn) < count:
        proposed = _laplace(deviation, 3 * (count - len(drawn)))
        gap = np.minimum(abs(proposed) - deviation, _FAR)
        drawn = np.concatenate([drawn, proposed[_exp_coins(gap**2, 2 * deviation**2)]])
    return drawn[:count]


def _laplace(scale: int, most: int) -> np.ndarray:
    """Up to `most` integers whose chances follow exp(-|x| / scale)."""
    size = _uniform(scale, most)
    size = size[_small_exp_coins(size, scale)]
    size += scale * _streaks(len(size))
    negative = _uniform(2, len(size)) == 1
    return np.where(negative, -size, size)[~(negative & (size == 0))]


def _exp_coins(numerators: np.ndarray, denominator: int) -> np.ndarray:
    """Each is true with the chance exp(-numerator / denominator)."""
    whole, part = np.divmod(numerators, denominator)
    return (_streaks(len(whole)) >= whole) & _small_exp_coins(part, denominator)


def _streaks(count: int) -> np.ndarray:
    """Each is k or more with the chance exp(-k)."""
    lengths, going = np.zeros(count, np.int64), np.arange(count)
    while (going := going[_small_exp_coins(np.ones(len(going), np.int64), 1)]).size:
        lengths[going] += 1
    return lengths


def _small_exp_coins(numerators: np.ndarray, denominator: int) -> np.ndarray:
    """The same, of ratios up to 1. Toss k has the chance ratio / k, and the first lost must be odd."""
    heads, going, toss = np.zeros(len(numerators), bool), np.arange(len(numerators)), 1
    while going.size:
        heads[going] = toss % 2
        going = going[_uniform(denominator, len(going)) < numerators[going]]
        going, toss = going[_uniform(toss, len(going)) == 0], toss + 1
    return heads


def _uniform(bound: int, count: int) -> np.ndarray:
    """From 0 to below `bound`."""
    drawn, bits = np.zeros(count * (bound == 1), np.int64), 2 ** (bound - 1).bit_length() - 1
    while len(drawn) < count:
        words = np.frombuffer(secrets.token_bytes(8 * (count - len(drawn))), np.int64) & bits
        drawn = np.concatenate([drawn, words[words < bound]])
    return drawn
