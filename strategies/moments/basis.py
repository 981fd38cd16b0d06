"""The shared low-dimensional basis: principal components of the standardised features."""

from collections.abc import Sequence

import numpy as np

from fewfed.common.messages import Arrays
from fewfed.common.moments import unpack

_MIN_COMPONENTS = 96
_MIN_UNIT_COMPONENTS = 32
_MAX_COMPONENTS = 256
# A spread below this fraction of a feature's mean is float32 rounding, not signal.
_ROUNDING = 2e-7


def fit_basis(replies: Sequence[Arrays], classes: int, *, prompted: bool) -> Arrays:
    """Pool devices' moments into ``centre`` [d] and ``projection`` [d, k]: f = (x - centre) @ projection.

    Constant features get no weight. The components keep their variances, so that shrinking toward the
    identity later damps the minor ones most. Every reply must cover at least one example.

    With no prompt, an encoder's wide features do better with fewer components, and with f scaled to ``unit``
    length: its direction tells the class, and its length only how typical the example is.
    """
    counts = np.array([reply["count"][0] for reply in replies])
    means = np.stack([reply["sum"] for reply in replies]) / counts[:, None]
    centre = counts @ means / counts.sum()
    within = np.zeros(replies[0]["scatter"].shape)
    for reply in replies:
        within += reply["scatter"]
    gaps = means - centre
    covariance = (unpack(within) + (gaps.T * counts) @ gaps) / counts.sum()

    spread = np.sqrt(np.maximum(covariance.diagonal(), 0))
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > _ROUNDING * np.abs(centre))
    _, directions = np.linalg.eigh(covariance * scale * scale[:, None])
    unit = not prompted and len(centre) > _MAX_COMPONENTS
    components = min(max(2 * classes, _MIN_UNIT_COMPONENTS if unit else _MIN_COMPONENTS), _MAX_COMPONENTS)
    projection = scale[:, None] * directions[:, ::-1][:, :components]
    basis = {"centre": centre, "projection": np.ascontiguousarray(projection, dtype=np.float32)}
    return basis | ({"unit": np.ones(1)} if unit else {})
