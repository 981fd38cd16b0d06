"""How well predictions match the truth."""

import numpy as np

_CALIBRATION_BINS = 10


def scores(probabilities: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Macro F1 averages over the classes that occur or are predicted."""
    predicted, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    right = predicted == truth
    f1 = [
        2 * (right & (truth == label)).sum() / ((truth == label).sum() + (predicted == label).sum())
        for label in np.union1d(truth, predicted)
    ]
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    gaps = np.bincount(bins, weights=confidence - right)
    return {
        "accuracy": float(right.mean()),
        "macro_f1": float(np.mean(f1)),
        "calibration_error": float(np.abs(gaps).sum() / len(truth)),
    }


def glue_scores(predicted: np.ndarray, truth: np.ndarray, classes: int) -> dict[str, float | None]:
    """Matthews correlation, 0 for a constant guess; and with two classes, the F1 of the first."""
    guessed, actual = (np.eye(classes)[each] for each in (predicted, truth))
    met = guessed[:, 0].sum() + actual[:, 0].sum()
    f1 = float(2 * guessed[:, 0] @ actual[:, 0] / met) if classes == 2 and met else None
    return {"matthews": _correlation(guessed, actual), "f1": f1}


def number_scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    return {
        "pearson": _correlation(predicted, truth),
        "spearman": _correlation(_ranks(predicted), _ranks(truth)),
        "mean_error": float(abs(predicted - truth).mean()),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    spread = np.linalg.norm(first) * np.linalg.norm(second)
    return float((first * second).sum() / spread) if spread > 1e-9 else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]
