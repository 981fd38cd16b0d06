"""Whether a row is unlike those that a model was fitted on, from the model's `usual_` arrays.

A row's distance is its squared Mahalanobis distance to the nearest class mean (Lee et al. 2018), plus a
charge for each feature that is missing where it hardly ever was.
"""

from collections.abc import Mapping

import numpy as np

USUAL = "usual_"  # begins the names of the arrays that describe the training rows' features
LIMIT = "usual_limit"  # a model that lacks it cannot tell
FALSE_ALARMS = 0.03  # the share of ordinary rows that lie beyond the limit


def unfamiliar(model: Mapping[str, np.ndarray], features: np.ndarray) -> list[bool | None]:
    if LIMIT not in model:
        return [None] * len(features)
    nearest = squared_distances(whitened(model, features), model["usual_means"]).min(axis=1)
    return (nearest + charges(model, features) > model[LIMIT]).tolist()


def whitened(model: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    """In the space of `usual_means`."""
    return ((features - model["usual_centre"]).astype(np.float32) @ model["usual_whitening"]).astype(float)


def squared_distances(rows: np.ndarray, means: np.ndarray) -> np.ndarray:
    return (rows**2).sum(axis=1, keepdims=True) - 2 * rows @ means.T + (means**2).sum(axis=1)


def charges(model: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    """A missing measure, such as the shape of a flat series, is exactly 0, which would look ideal."""
    return (features == 0) @ model["usual_charges"]


def without_usual(model: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For a model whose features have changed."""
    return {name: array for name, array in model.items() if not name.startswith(USUAL)}
