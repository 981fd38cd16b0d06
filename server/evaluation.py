"""Scores on the test rows. They are reported, and never steer a run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fewfed.common.data.examples import Example
from fewfed.common.messages import Arrays
from fewfed.common.models.cache import Cache
from fewfed.common.models.classifier import Classifier
from fewfed.common.models.features import EXACT, Features, Watcher
from fewfed.common.models.saved import model_sha256, probabilities
from fewfed.common.progress import ProgressFile

_CALIBRATION_BINS = 10


def scores(chances: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Macro F1 averages over the classes that occur or are predicted."""
    predicted, confidence = chances.argmax(axis=1), chances.max(axis=1)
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


@dataclass(frozen=True)
class _Watcher(Watcher):
    progress: ProgressFile

    def advance(self, done: int, total: int) -> None:
        self.progress.advance(done, total)


class Evaluator:
    def __init__(
        self, classifier: Classifier, test: Sequence[Example], cache: Cache, progress: ProgressFile
    ) -> None:
        texts = [example.inputs for example in test]
        self._features = Features(classifier, texts, EXACT, cache, _Watcher(progress), shared_cache=True)
        self._truth = np.array([classifier.task.classes.index(str(example.label)) for example in test])
        self._progress = progress
        self._untrained = classifier.weights()
        self._known: dict[str, dict[str, float]] = {}

    def __call__(self, model: Arrays, *, settled: bool = False) -> dict[str, float]:
        """Empty where there are no test rows. `settled`: a stage has ended on these weights."""
        if not len(self._truth):
            return {}
        if (key := model_sha256(model)) not in self._known:
            self._progress.begin("test")
            self._features.classifier.load(model)
            # Other heads may be scored on such weights, or the pretrained ones, so their outputs are kept.
            remember = settled or np.array_equal(model["weights"], self._untrained)
            self._known[key] = scores(probabilities(self._features, model, remember=remember), self._truth)
        return self._known[key]
