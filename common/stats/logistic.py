"""A linear correction to a classifier, from a few labels."""

from collections.abc import Sequence

import numpy as np

from fewfed.common.portable.head import softmax

_TRUSTS = 0.5 ** np.arange(7)
_STEPS = 100


def correction(
    logits: np.ndarray, features: Sequence[np.ndarray], labels: np.ndarray, penalty: float
) -> tuple[float, list[np.ndarray], np.ndarray]:
    """For the new logits `trust * logits + bias`, plus `features @ weight.T` for each kind of features.

    Trust is fitted first, since no small correction could overturn logits that are sure and wrong. The
    `penalty` shrinks the rest to nothing. It is on rows of mean square length 1, shared evenly by the kinds.
    """
    truth = np.eye(logits.shape[1])[labels]
    # A class with no label has only its logits to keep it.
    trusts = _TRUSTS if truth.any(axis=0).all() else _TRUSTS[:1]
    trust = max(trusts, key=lambda each: (truth * np.log(softmax(each * logits) + 1e-300)).sum())
    widths, centre = [each.shape[1] for each in features], np.hstack(features).mean(axis=0)
    sizes = np.repeat([(each.var(axis=0).sum() * len(features)) ** 0.5 or 1 for each in features], widths)
    inputs = np.hstack([(np.hstack(features) - centre) / sizes, np.ones((len(labels), 1))])
    span = np.linalg.qr(inputs.T)[0]  # the answer lies in it, and there are often far fewer rows than columns
    linear = span @ _fitted(trust * logits, inputs @ span, truth, penalty)
    weight = linear[:-1].T / sizes
    weights = list(map(np.ascontiguousarray, np.split(weight, np.cumsum(widths)[:-1], axis=1)))
    return float(trust), weights, linear[-1] - weight @ centre


def _fitted(logits: np.ndarray, inputs: np.ndarray, truth: np.ndarray, penalty: float) -> np.ndarray:
    """Newton's steps under a fixed bound on the curvature (Böhning 1992), so that none can overshoot."""
    inverse = np.linalg.inv(inputs.T @ inputs / 2 + penalty * np.eye(inputs.shape[1]))
    linear = np.zeros((inputs.shape[1], truth.shape[1]))
    for _ in range(_STEPS):
        linear += inverse @ (inputs.T @ (truth - softmax(logits + inputs @ linear)) - penalty * linear)
    return linear
