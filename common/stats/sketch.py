"""A scatter matrix's main directions, from its product with a few fixed random vectors (Nyström's method)."""

from functools import cache

import numpy as np

from fewfed.common.seeds import generator

RANK = 48


@cache
def _probes(width: int) -> np.ndarray:
    return generator("sketch").standard_normal((width, min(width, RANK)))


def sketch_of(rows: np.ndarray) -> np.ndarray:
    """[width, rank]. Sketches of different rows add up."""
    return rows.T @ (rows @ _probes(rows.shape[1]))


def whitened(vectors: np.ndarray, sketch: np.ndarray, ridge: float) -> np.ndarray:
    """`vectors @ inverse(scatter / ridge + identity)`; exact for a scatter of low rank."""
    core = _probes(len(sketch)).T @ sketch
    sizes, directions = np.linalg.eigh((core + core.T) / 2)
    real = sizes > 1e-5 * sizes.max()  # the rest is rounding
    factor = sketch @ directions[:, real] / np.sqrt(sizes[real])
    damped = factor.T @ factor + ridge * np.eye(real.sum())
    return vectors - vectors @ factor @ np.linalg.solve(damped, factor.T)
