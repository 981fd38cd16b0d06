"""How well predictions match the truth.

A confusion matrix adds up across devices. It is [true class, predicted class], with a last row and column for
what is none of the task's classes. For a number it is [count, summed squared error, sum, sum of squares].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewfed.common.data.examples import class_finder
from fewfed.common.recipe.schema import Task

_CALIBRATION_BINS = 10
_SET_ASIDE = 0, 0.05, 0.1, 0.2, 0.3, 0.5
# The lower ends of bins of confidence, which narrow toward both ends.
CONFIDENCES = np.concatenate([[0], 1 / (1 + np.exp(-np.linspace(-5, 10, 61)))])


@dataclass(frozen=True)
class Estimate:
    """Accuracy estimated by cross-validation on ``labels`` gold labels, with a 95% interval.

    It describes examples that are drawn as the gold ones were.
    """

    accuracy: float
    low: float
    high: float
    labels: int

    @classmethod
    def of(cls, accuracy: float, labels: int) -> "Estimate":
        return cls(accuracy, *wilson(accuracy, labels), labels)


def scores(probabilities: np.ndarray, truth: np.ndarray) -> dict[str, Any]:
    """Macro F1 is over the classes that occur or are predicted. With two classes, `f1` is the first one's."""
    predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    right, classes = predicted == truth, probabilities.shape[1]
    confusion = np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)
    f1 = [each["f1"] for each in class_scores(confusion, [""] * classes)]
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    return {
        "accuracy": float(right.mean()),
        "macro_f1": float(np.mean([each for each in f1 if each is not None])),
        "calibration_error": float(abs(np.bincount(bins, weights=confidence - right)).sum() / len(truth)),
        "matthews": _correlation(np.eye(classes)[predicted], np.eye(classes)[truth]),
        "f1": f1[0] if classes == 2 else None,
        "set_aside": set_aside(confidence, np.ones(len(truth)), right),
        "confusion": np.column_stack([np.argwhere(confusion), confusion[confusion > 0]]).tolist(),
    }


def number_scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    return {
        "pearson": _correlation(predicted, truth),
        "spearman": _correlation(_ranks(predicted), _ranks(truth)),
        "mean_error": float(abs(predicted - truth).mean()),
    }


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


def confused_pairs(confusion: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Each class and another that it was taken for, the commonest first."""
    pairs = [pair for pair in np.argwhere(confusion[: len(classes), : len(classes)]) if pair[0] != pair[1]]
    return [
        {"class": classes[truth], "taken_for": classes[guess], "rows": round(float(confusion[truth, guess]))}
        for truth, guess in sorted(pairs, key=lambda pair: -confusion[tuple(pair)])
    ]


def by_confidence(confidences: Sequence[float], right: Sequence[bool]) -> np.ndarray:
    """[2, bins] of rows and of right ones, which add up across devices."""
    bins = np.searchsorted(CONFIDENCES, confidences, side="right") - 1
    return np.stack([np.bincount(bins, each, len(CONFIDENCES)) for each in (None, right)], dtype=float)


def set_aside(confidences: np.ndarray, rows: np.ndarray, hits: np.ndarray) -> list[dict[str, float]]:
    """The `accuracy` of the rest, where a `share` of rows is set aside for a confidence `below` some level.

    There are so many `rows` and `hits` at each confidence. Equally sure rows stay or go together.
    """
    levels, places = np.unique(confidences[rows > 0].round(4), return_inverse=True)  # as predict prints them
    kept, right = (np.bincount(places, each[rows > 0])[::-1].cumsum()[::-1] for each in (rows, hits))
    shares = 1 - kept / kept[:1]
    chosen = sorted({int(abs(shares - share).argmin()) for share in _SET_ASIDE}) if len(levels) else []
    points = np.column_stack([shares, levels, right / kept])[chosen].tolist()
    return [{"share": share, "below": below * bool(share), "accuracy": rest} for share, below, rest in points]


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
        score = {
            "precision": hits / guesses if guesses else None,
            "recall": hits / rows if rows else None,
            "recall_interval": wilson(hits / rows, rows) if rows else None,
            "f1": 2 * hits / (rows + guesses) if rows + guesses else None,
        }
        scores.append({"class": name, "rows": rows, **score})
    return scores


def weakest(scores: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Of `class_scores`, by F1. Classes with no rows come last."""
    return sorted(scores, key=lambda each: (not each["rows"], each["f1"] or 0))[:count]


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    spread = np.linalg.norm(first) * np.linalg.norm(second)
    return float((first * second).sum() / spread) if spread > 1e-9 else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]
