"""Which predictions become pseudo labels: FeS's most confident, those above a threshold, or by quota.

Plain confidence favours the classes that the model already finds easy, and training makes that worse.
"""

import numpy as np

_STEPS = 3
_PRIOR_EXAMPLES = 2.0  # per class, so that a small pool's estimate stays near even


def most_confident(probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the chosen rows of [examples, classes], and their labels. Ties go to the lowest."""
    chosen = np.argsort(-probabilities.max(axis=1), kind="stable")[:count]
    return chosen, probabilities[chosen].argmax(axis=1)


def learning_status(probabilities: np.ndarray) -> float:
    """The paper's tau: the mean confidence over [examples, classes]."""
    return float(probabilities.max(axis=1).mean())


def class_thresholds(probabilities: np.ndarray) -> np.ndarray:
    """The learning status, lowered for classes that the model seldom predicts here."""
    return thresholds_from(learning_status(probabilities), probabilities.mean(axis=0))


def thresholds_from(status: float, class_means: np.ndarray) -> np.ndarray:
    return status * class_means / class_means.max()


def passing(probabilities: np.ndarray, thresholds: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the rows that reach their predicted class's threshold, and their labels."""
    labels = probabilities.argmax(axis=1)
    needed = np.broadcast_to(thresholds, probabilities.shape[1])[labels]
    chosen = np.flatnonzero(probabilities.max(axis=1) >= needed - 1e-12)  # a mean can round above its terms
    return chosen, labels[chosen]


def above_class_thresholds(probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """However many pass."""
    return passing(probabilities, class_thresholds(probabilities))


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
        ranked = members[np.argsort(-confidence[members], kind="stable")]
        depth[ranked] = (np.arange(len(ranked)) + 0.5) / len(ranked)
    chosen = np.argsort(depth, kind="stable")[:count]
    return chosen, labels[chosen]
