"""Between epsilon and the rho of zero-concentrated privacy, which adds up over releases.

The bound is that of Canonne, Kamath and Steinke (2020). It holds at every order, so a grid of them is sound.
"""

import numpy as np

_ORDERS = 1 + np.geomspace(1e-3, 1e5, 4000)


def epsilon_of(rho: float, delta: float) -> float:
    return max(0.0, float((_ORDERS * rho + _slack(delta)).min())) if rho else 0.0


def rho_of(epsilon: float, delta: float) -> float:
    """The most that stays within `epsilon`."""
    return float(((epsilon - _slack(delta)) / _ORDERS).max())


def _slack(delta: float) -> np.ndarray:
    return np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
