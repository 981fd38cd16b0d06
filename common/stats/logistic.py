"""A linear correction to a classifier, from a few labels."""

import numpy as np

from fewfed.common.portable.head import softmax

_TRUSTS = 0.5 ** np.arange(7)
_PENALTY = 0.05  # on features whose rows have a mean square length of 1
_STEPS = 200


def correction(
    logits: np.ndarray, features: np.ndarray, labels: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """For the new logits `trust * logits + features @ weight.T + bias`.

    Trust is fitted first, since no small correction could overturn logits that are sure and wrong.
    """
    truth = np.eye(logits.shape[1])[labels]
    trust = max(_TRUSTS, key=lambda each: (truth * np.log(softmax(each * logits) + 1e-300)).sum())
    centre = features.mean(axis=0)
    size = np.linalg.norm(features - centre) / len(features) ** 0.5 or 1
    inputs = np.hstack([(features - centre) / size, np.ones((len(features), 1))])
    # Newton's steps under a fixed bound on the curvature (Böhning 1992), so that none can overshoot.
    inverse = np.linalg.inv(inputs.T @ inputs / 2 + _PENALTY * np.eye(inputs.shape[1]))
    linear = np.zeros((inputs.shape[1], truth.shape[1]))
    for _ in range(_STEPS):
        errors = truth - softmax(trust * logits + inputs @ linear)
        linear += inverse @ (inputs.T @ errors - _PENALTY * linear)
    weight = np.ascontiguousarray(linear[:-1].T / size)
    return float(trust), weight, linear[-1] - weight @ centre
