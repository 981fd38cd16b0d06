"""The most confident predictions of each class, with quotas from this device's estimated class shares.

Plain confidence favours whichever classes the model already finds easy, and training then makes that worse.
"""

import numpy as np

_STEPS = 3
_PRIOR_EXAMPLES = 2.0  # per class, so that a small pool's estimate stays near even


def adapted(probabilities: np.ndarray) -> np.ndarray:
    """Posteriors under this pool's own class shares, by a few steps of EM (Saerens et al. 2002)."""
    posteriors = probabilities
    for _ in range(_STEPS):
        posteriors = probabilities * (posteriors.sum(axis=0) + _PRIOR_EXAMPLES)
        posteriors /= posteriors.sum(axis=1, keepdims=True)
    return posteriors


def by_quota(probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the chosen rows of [examples, classes], and their labels.

    Every class gives the same share of the examples predicted as it, its most confident first.
    """
    posteriors = adapted(probabilities)
    labels, confidence = posteriors.argmax(axis=1), posteriors.max(axis=1)
    depth = np.empty(len(labels))  # how far down its class's ranking each example is, from 0 to 1
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        depth[members[np.argsort(-confidence[members], kind="stable")]] = (
            np.arange(len(members)) + 0.5
        ) / len(members)
    chosen = np.argsort(depth, kind="stable")[:count]
    return chosen, labels[chosen]
