"""The shared low-dimensional basis: principal components of the standardised features."""

import numpy as np

from fewfed.common.protocol.auto import MomentSums
from fewfed.common.stats.moments import covariance_of, standardising, unit_rows

_MIN_COMPONENTS = 96
_MIN_UNIT_COMPONENTS = 32
_MAX_COMPONENTS = 256
_LABELS_A_COMPONENT = 8
_NAMES_SPREAD = 2.0  # Of their logits over the examples: about that of a prompt's.
_EMPTY = 1e-9  # A component with this share of the first one's variance holds no example.


def fit_basis(
    total: MomentSums, classes: int, *, prompted: bool, named: bool, fewest: int = 0
) -> tuple[np.ndarray, np.ndarray, bool]:
    """``centre`` [d], ``projection`` [d, k] and ``unit``: f = (x - centre) @ projection.

    Constant features get no weight. The components keep their variances, so that shrinking toward the
    identity later damps the minor ones most.

    With no prompt, an encoder's wide features do better with f scaled to ``unit`` length: its direction tells
    the class, and its length only how typical the example is. With no names either, fewer components do.
    """
    centre, covariance, scale = total.sum / total.count, covariance_of(total), standardising(total)
    sizes, directions = np.linalg.eigh(covariance * scale * scale[:, None])
    directions *= sizes > _EMPTY * sizes[-1]  # rounding alone decides where the others point
    unit = not prompted and len(centre) > _MAX_COMPONENTS
    fewest = max(fewest, _MIN_UNIT_COMPONENTS if unit and not named else _MIN_COMPONENTS)
    projection = scale[:, None] * directions[:, ::-1][:, : components(classes, total.labelled, fewest)]
    return centre, np.ascontiguousarray(projection, dtype=np.float32), unit


def components(classes: int, labels: float, fewest: int = _MIN_COMPONENTS) -> int:
    return min(max(fewest, 2 * classes, int(labels) // _LABELS_A_COMPONENT), _MAX_COMPONENTS)


def nearness(names: np.ndarray, total: MomentSums, projection: np.ndarray, *, unit: bool) -> np.ndarray:
    """The map [k, C] from f to logits that say how near it is to each of the embedded ``names`` [C, d].

    Names are centred on each other, since all differ from whole texts in the same way. Comparing them within
    the basis leaves out the directions in which the examples hardly vary, which are mostly noise.
    """
    directions = unit_rows((names - names.mean(axis=0)) @ projection).T
    directions -= directions.mean(axis=1, keepdims=True)
    variances = ((covariance_of(total) @ projection) * projection).sum(axis=0)
    variance = (variances @ directions**2).mean() / (max(variances.sum(), _EMPTY) if unit else 1)
    return directions * _NAMES_SPREAD / np.sqrt(max(variance, _EMPTY))
