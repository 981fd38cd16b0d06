"""How a model did on labelled examples, as counts that add up across devices.

For classes a tally is [true class, predicted class]. The last row and column are for labels and predictions
that are none of the task's classes. For a number it is [count, summed squared error, sum, sum of squares].
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fewfed.common.data.examples import class_finder
from fewfed.common.recipe.schema import Task


def confusion_of(task: Task, labels: Sequence[str], predictions: Sequence[Any]) -> np.ndarray:
    if task.range:
        truth = np.array(labels, float)
        errors = truth - np.array(predictions, float)
        return np.array([len(truth), errors @ errors, truth.sum(), truth @ truth])
    class_of, places = class_finder(task), {name: at for at, name in enumerate(task.classes)}
    confusion = np.zeros((len(places) + 1,) * 2)
    for pair in zip(labels, predictions, strict=True):
        confusion[tuple(places.get(class_of(name) or "", -1) for name in pair)] += 1
    return confusion


def count_of(confusion: np.ndarray) -> int:
    return round(confusion[0] if confusion.ndim == 1 else confusion.sum())


def error_of(confusion: np.ndarray) -> float:
    """Summed: squared errors, or wrong classes."""
    return float(confusion[1] if confusion.ndim == 1 else confusion.sum() - np.trace(confusion[:-1, :-1]))


def kappa_of(confusion: np.ndarray) -> float | None:
    """1 if it is always right, and 0 if no better than chance: Cohen's kappa, or R squared."""
    if not (count := count_of(confusion)):
        return None
    if confusion.ndim == 1:
        by_chance = confusion[3] - confusion[2] ** 2 / count
    else:
        by_chance = count - confusion.sum(axis=1)[:-1] @ confusion.sum(axis=0)[:-1] / count
    return float(1 - error_of(confusion) / by_chance) if by_chance > 1e-9 else None


def wilson(rate: float, count: float) -> tuple[float, float]:
    """The 95% interval of a share."""
    slack = 1.96**2 / count
    middle = (rate + slack / 2) / (1 + slack)
    reach = math.sqrt(slack * rate * (1 - rate) + slack**2 / 4) / (1 + slack)
    return max(middle - reach, 0.0), min(middle + reach, 1.0)


def class_scores(confusion: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Of each class in [true, predicted] counts. What has no denominator is None."""
    scores = []
    for at, name in enumerate(classes):
        hits, rows, guesses = float(confusion[at, at]), int(confusion[at].sum()), int(confusion[:, at].sum())
        scores.append(
            {
                "class": name,
                "rows": rows,
                "precision": hits / guesses if guesses else None,
                "recall": hits / rows if rows else None,
                "recall_interval": wilson(hits / rows, rows) if rows else None,
                "f1": 2 * hits / (rows + guesses) if rows + guesses else None,
            }
        )
    return scores
