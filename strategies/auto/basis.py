"""The shared low-dimensional basis: principal components of the standardised features."""

import numpy as np

from fewfed.common.protocol.auto import MomentSums
from fewfed.common.stats.moments import unpack

_MIN_COMPONENTS = 96
_MIN_UNIT_COMPONENTS = 32
_MAX_COMPONENTS = 256
_ROUNDING = 1e-6  # A spread below this fraction of a feature's mean is rounding, not signal.
_STEP = 2.0**-24  # A device's sums are trusted no more finely than this.
_MANY_DEVICES = 1024
_EMPTY = 1e-9  # A component with this share of the first one's variance holds no example.


def fit_basis(total: MomentSums, classes: int, *, prompted: bool) -> tuple[np.ndarray, np.ndarray, bool]:
    """``centre`` [d], ``projection`` [d, k] and ``unit``: f = (x - centre) @ projection.

    Constant features get no weight. The components keep their variances, so that shrinking toward the
    identity later damps the minor ones most.

    With no prompt, an encoder's wide features do better with fewer components, and with f scaled to ``unit``
    length: its direction tells the class, and its length only how typical the example is.
    """
    rows = total.count
    centre = total.sum / rows
    covariance = unpack(total.scatter) / rows - np.outer(centre, centre)

    # Each device adds a step of error. Allowing for the most there could be keeps the split out of it.
    floor = max(total.devices, min(rows, _MANY_DEVICES)) * _STEP * (1 + 2 * abs(centre)) / rows
    variance = covariance.diagonal()
    live = variance > np.maximum(floor, (_ROUNDING * centre) ** 2)
    scale = live / np.sqrt(np.where(live, variance, 1))
    sizes, directions = np.linalg.eigh(covariance * scale * scale[:, None])
    directions *= sizes > _EMPTY * sizes[-1]  # rounding alone decides where the others point
    unit = not prompted and len(centre) > _MAX_COMPONENTS
    components = min(max(2 * classes, _MIN_UNIT_COMPONENTS if unit else _MIN_COMPONENTS), _MAX_COMPONENTS)
    projection = scale[:, None] * directions[:, ::-1][:, :components]
    return centre, np.ascontiguousarray(projection, dtype=np.float32), unit
