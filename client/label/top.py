"""FeS's rule as published: the most confident predictions, whatever their class."""

import numpy as np


def most_confident(probabilities: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the chosen rows of [examples, classes], and their labels. Ties go to the lowest."""
    chosen = np.argsort(-probabilities.max(axis=1), kind="stable")[:count]
    return chosen, probabilities[chosen].argmax(axis=1)
