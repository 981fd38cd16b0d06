"""A trained classifier, for programs that use fewfed."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fewfed.common.data.examples import Inputs
from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.table import table_of_records
from fewfed.common.errors import InputError
from fewfed.common.models.cache import Cache
from fewfed.common.models.features import EXACT, Features, Precision, Watcher
from fewfed.common.models.saved import load_model, logits_of


class Predictor:
    """A saved model, on inputs as they are stored."""

    def __init__(self, run: Path, level: int | None = None) -> None:
        self._classifier, self._arrays = load_model(run, level)
        self.task = self._classifier.task

    def classify(
        self, texts: Sequence[Inputs], watcher: Watcher | None = None, cache: Cache | None = None
    ) -> list[tuple[Any, float | None]]:
        task, device = self.task, self._classifier.device
        precision = Precision.on_device("auto", device) if cache else EXACT  # as training left it there
        features = Features(self._classifier, texts, precision, cache, watcher, shared_cache=True)
        logits = logits_of(features, self._arrays, remember=cache is not None)
        if task.range:
            return [(task.number(output), None) for output in logits[:, 0].tolist()]
        return [(task.classes[row.argmax()], float(row.max())) for row in logits.softmax(dim=1).numpy()]


class Model:
    """As `fewfed.load` returns it."""

    def __init__(self, run: Path, level: int | None = None) -> None:
        self._predictor = Predictor(run, level)

    @property
    def classes(self) -> list[str]:
        return self._predictor.task.classes

    def predict(self, rows: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Each row's own keys, then `prediction`, a class name, and `confidence`, its probability.

        A model of a number predicts a float, with a confidence of None.
        """
        rows = list(rows)
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError('predict takes a list of dicts, such as [{"text": "..."}].')
        if not rows:
            return []
        task, examples = self._predictor.task, []
        for number, row in enumerate(rows, 1):
            table = table_of_records(f"The input's row {number}", [(number, row)], task.columns)
            usable, faults = stored_inputs(table, task)
            if faults:
                raise InputError(f"{faults[0]} Give an image's path, its bytes or a Pillow image.")
            examples.append(usable[0])
        answers = self._predictor.classify(examples)
        return [
            {**row, "prediction": name, "confidence": confidence}
            for row, (name, confidence) in zip(rows, answers, strict=True)
        ]
