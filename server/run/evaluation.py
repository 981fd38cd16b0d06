"""Scores on the test rows. They are reported, and never steer a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.data.examples import Example
from fewfed.common.models.bundle import model_sha256
from fewfed.common.models.cache import Cache
from fewfed.common.models.features import EXACT, Features, ProgressCallback
from fewfed.common.models.saved import logits_of
from fewfed.common.progress import ProgressFile
from fewfed.common.protocol.payload import Arrays
from fewfed.common.stats.measures import glue_scores, number_scores, scores


@dataclass(frozen=True)
class _Callback(ProgressCallback):
    progress: ProgressFile

    def advance(self, done: int, total: int) -> None:
        self.progress.advance(done, total)


class Evaluator:
    def __init__(
        self, classifier: Classifier, test: Sequence[Example], cache: Cache, progress: ProgressFile
    ) -> None:
        texts = [example.inputs for example in test]
        self._features = Features(classifier, texts, EXACT, cache, _Callback(progress), shared_cache=True)
        self._truth = np.array([classifier.task.target(example.label) for example in test])
        self._progress = progress
        self._untrained = classifier.weights()
        self._known: dict[str, dict[str, Any]] = {}

    def __call__(self, model: Arrays, *, settled: bool = False) -> dict[str, Any]:
        """Empty where there are no test rows. `settled`: a stage has ended on these weights."""
        if not len(self._truth):
            return {}
        if (key := model_sha256(model)) not in self._known:
            self._progress.begin("test")
            self._features.classifier.load(model)
            # Other heads may be scored on such weights, or the pretrained ones, so their outputs are kept.
            cache_outputs = settled or np.array_equal(model["weights"], self._untrained)
            self._known[key] = self._scores(logits_of(self._features, model, cache_outputs=cache_outputs))
        return self._known[key]

    def _scores(self, logits: Tensor) -> dict[str, Any]:
        task = self._features.classifier.task
        if task.range:
            return number_scores(
                *(np.vectorize(task.number, [float])(each) for each in (logits[:, 0], self._truth))
            )
        probabilities = logits.softmax(dim=1).numpy()
        predicted = probabilities.argmax(axis=1)
        pairs, counts = np.unique(np.stack([self._truth, predicted], axis=1), axis=0, return_counts=True)
        confusion = {"confusion": np.column_stack([pairs, counts]).tolist()}
        return (
            scores(probabilities, self._truth) | glue_scores(predicted, self._truth, task.outputs) | confusion
        )
