"""FedPA's client (Al-Shedivat et al., ICLR 2021): a delta corrected by the local posterior's covariance."""

from collections.abc import Sequence

import numpy as np


def posterior_delta(
    received: np.ndarray, samples: Sequence[np.ndarray], shrinkage: float, *, relative: bool = False
) -> np.ndarray:
    """`inverse(Sigma) @ (received - mean)`, for l flat samples with covariance S.

    As published, `Sigma = (I + (l - 1) rho S) / (1 + (l - 1) rho)` with rho the `shrinkage`. That compares S
    with the identity, so its effect depends on the weights' scale, and the divisor lengthens the delta.
    If `relative`, `Sigma = I + shrinkage * S / s`, where s is the mean of S's l - 1 eigenvalues.
    """
    moves = [sample - received for sample in samples]  # small numbers, which round less
    others = len(moves) - 1
    if not relative:
        return (1 + others * shrinkage) * _solved(moves, shrinkage)
    mean = sum(moves) / len(moves)
    scatter = sum(_dot(move - mean, move - mean) for move in moves)
    return _solved(moves, shrinkage * others / scatter if scatter > 1e-30 else 0)


def _solved(moves: Sequence[np.ndarray], rho: float) -> np.ndarray:
    """`inverse(I + (l - 1) rho S) @ -mean`, by one rank-one update per sample, in O(l d) memory."""
    mean, delta = moves[0], -moves[0]
    updates: list[tuple[float, np.ndarray]] = []
    for count, move in enumerate(moves[1:], 2):
        gap = move - mean
        solved = gap - sum(weight * _dot(earlier, gap) * earlier for weight, earlier in updates)
        gain, length = rho * (count - 1) / count, _dot(gap, solved)
        weight = gain / (1 + gain * length)
        delta = delta - (1 + weight * (count * _dot(gap, delta) - length)) / count * solved
        updates.append((weight, solved))
        mean = mean + gap / count
    return delta


def _dot(first: np.ndarray, second: np.ndarray) -> float:
    return float(first @ second)
