"""FeS's rule as published: the most confident predictions, whatever their class."""

import numpy as np


def most_confident(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Positions of the chosen rows of [examples, classes]. Ties go to the lowest."""
    return np.argsort(-probabilities.max(axis=1), kind="stable")[:count]
