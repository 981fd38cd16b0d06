"""Scores on the test rows, and of pseudo labels. They are reported, and never steer a run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewfed.common.data.examples import Example
from fewfed.common.models.bundle import model_sha256
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import EXACT, Features
from fewfed.common.models.saved import finite
from fewfed.common.portable.head import softmax
from fewfed.common.progress import ProgressFile
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.stats.measures import number_scores, scores
from fewfed.server.run.folder import RunFolder


class Evaluator:
    def __init__(
        self,
        encoder: Encoder,
        test: Sequence[Example],
        cache: FeatureCache,
        progress: ProgressFile,
        others: Sequence[Encoder] = (),
    ) -> None:
        """`others` are the members that follow `encoder` in an ensemble."""
        texts, members = [example.inputs for example in test], [encoder, *others]
        self._features = [
            Features(each, texts, EXACT, cache, progress, shared_cache=True) for each in members
        ]
        self._truth = np.array([encoder.task.target(example.label) for example in test])
        self._task, self._progress = encoder.task, progress
        self._untrained = encoder.weights()
        self._known: dict[str, dict[str, Any]] = {}

    def __call__(self, model: Arrays, *, settled: bool = False) -> dict[str, Any]:
        """Empty where there are no test rows. `settled`: a stage has ended on these weights."""
        if not len(self._truth):
            return {}
        if (key := model_sha256(model)) not in self._known:
            self._progress.begin("test")
            # Other heads may be scored on such weights, or the pretrained ones, so their outputs are kept.
            cache_outputs, logits = settled or np.array_equal(model["weights"], self._untrained), []
            for at, features in enumerate(self._features):
                features.encoder.load(own := Parameters(model).member(at))
                logits.append(finite(features.logits(own, cache_outputs=cache_outputs)))
            self._known[key] = self._scores(np.sum(logits, axis=0))
        return self._known[key]

    def _scores(self, logits: np.ndarray) -> dict[str, Any]:
        task = self._task
        if task.range:
            return number_scores(*np.vectorize(task.number, [float])([logits[:, 0], self._truth]))
        return scores(softmax(logits), self._truth)


def labelling_figures(
    records: Sequence[Mapping[str, Any]], folder: RunFolder, hidden: Mapping[str, Sequence[int]]
) -> dict[str, float | None]:
    """No message carries a pseudo label: their accuracy is read from emulated devices' own snapshots."""
    labellers = [record for record in records if "pseudo" in record]
    hits: list[bool] = []
    for record in labellers:
        path = folder.device(record["name"]) / "snapshots" / str(record.get("snapshot"))
        if record["name"] in hidden and path.name == record.get("snapshot") and path.is_file():
            snapshot = Payload.from_bytes(path.read_bytes()).arrays
            truth = np.array(hidden[record["name"]])[snapshot["pseudo_ids"] - 1]  # a store's ids start at 1
            hits += (truth == snapshot["pseudo_labels"])[truth >= 0].tolist()
    pool = sum(record["pool"] for record in labellers)
    return {
        "pseudo_coverage": sum(record["pseudo"] for record in labellers) / pool if pool else None,
        "pseudo_accuracy": float(np.mean(hits)) if hits else None,
    }
