"""Pseudo labels for the predictions that pass a threshold: a fixed one, or (FL)²'s, per device and class."""

import numpy as np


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
