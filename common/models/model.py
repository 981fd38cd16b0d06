"""A trained classifier, for programs that use fewfed."""

import logging
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.cells import require, spelling
from fewfed.common.data.examples import Inputs
from fewfed.common.data.inputs import stored_inputs
from fewfed.common.data.table import table_of_records
from fewfed.common.data.windows import window_records
from fewfed.common.errors import InputError
from fewfed.common.models.bundle import read_task
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import EXACT, Features
from fewfed.common.models.saved import Members, finite
from fewfed.common.portable.familiar import unfamiliar
from fewfed.common.portable.head import apply_head, softmax
from fewfed.common.portable.values import has_input, is_blank, typed
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task

log = logging.getLogger(__name__)
_ANSWER = "prediction", "confidence", "unfamiliar"


@dataclass(frozen=True)
class Prediction:
    value: Any  # a class's name, or a number
    probabilities: np.ndarray | None  # in the order of the task's classes; None for a number
    unfamiliar: bool | None  # None if the model cannot tell
    features: np.ndarray | None = None  # of an ensemble, its first member's

    @property
    def confidence(self) -> float | None:
        return None if self.probabilities is None else float(self.probabilities.max())


def answer_keys(task: Task, top: int = 1) -> list[str]:
    """What is added to a row. There are no more runners-up than classes."""
    if not isinstance(top, int) or top < 1:
        raise InputError(f"top is {top!r}. Give the number of classes to show, which is at least 1.")
    if top > 1 and task.range:
        raise InputError("This model predicts a number, which has no runners-up. Leave top out.")
    places = range(2, min(top, len(task.classes)) + 1)
    return [*_ANSWER, *(f"{key}_{place}" for place in places for key in _ANSWER[:2])]


def answer_of(prediction: Prediction | None, task: Task, top: int = 1) -> dict[str, Any]:
    keys = answer_keys(task, top)
    if prediction is None:
        return dict.fromkeys(keys)
    values = [prediction.value, prediction.confidence, prediction.unfamiliar]
    if top > 1 and (probabilities := prediction.probabilities) is not None:
        for at in np.argsort(-probabilities, kind="stable")[1:top]:
            values += task.classes[at], float(probabilities[at])
    return dict(zip(keys, values, strict=True))


class Predictor:
    """A saved model, on inputs as they are stored."""

    def __init__(
        self, run: Path, level: int | None = None, threads: int | None = None, *, resident: bool = False
    ) -> None:
        """`resident` keeps all of an ensemble's members in memory, which a device has no room for."""
        self._members = Members(run, level, resident=resident)
        self.task, self._threads = read_task(run), threads

    def answerable(self, rows: dict[int, Inputs]) -> dict[int, Inputs]:
        """Without those whose only values are in columns that never varied in training."""

        def varied(encoder: Encoder, model: Arrays) -> dict[int, Inputs]:
            if (scale := model.get("input_scale")) is None:
                return rows
            return {at: row for at, row in rows.items() if has_input(encoder.unscaled([row]), scale)}

        return self._members.each(varied)[0] if self.task.kind == "numbers" else rows

    def classify(
        self,
        texts: Sequence[Inputs],
        callback: ProgressCallback | None = None,
        cache: FeatureCache | None = None,
        *,
        keep_features: bool | Container[int] = False,
    ) -> list[Prediction]:
        """`keep_features` may give the positions of the only rows whose features are wanted."""
        wanted = range(len(texts) * keep_features) if isinstance(keep_features, bool) else keep_features
        task, precision = self.task, "auto" if cache else EXACT  # as training left it there

        def own_logits(encoder: Encoder, model: Arrays) -> tuple[np.ndarray, list, list]:
            if self._threads:
                encoder.use_threads(self._threads)
            rows = Features(encoder, texts, precision, cache, callback, shared_cache=True)
            logits, flags, kept = [np.empty((0, task.outputs))], [], []
            for block in rows.outputs(cache_outputs=cache is not None):
                logits.append(apply_head(model, block.logits, block.features))
                flags += unfamiliar(model, block.features)
                places = enumerate(block.features, block.start)
                kept += [row.copy() if at in wanted else None for at, row in places]
            return finite(np.concatenate(logits)), flags, kept

        each = self._members.each(own_logits)
        logits, (_, flags, features) = np.sum([own[0] for own in each], axis=0), each[0]
        if task.range:
            numbers = zip(logits[:, 0].tolist(), flags, features, strict=True)
            return [Prediction(task.number(output), None, *rest) for output, *rest in numbers]
        rows = zip(softmax(logits), flags, features, strict=True)
        return [Prediction(task.classes[row.argmax()], row, *rest) for row, *rest in rows]


class TrainedModel(Predictor):
    """As `fewfed.load` returns it."""

    @property
    def classes(self) -> list[str]:
        return self.task.classes

    def predict(self, rows: Iterable[Mapping[str, Any]], *, top: int = 1) -> list[dict[str, Any]]:
        """Each row's own keys, then `prediction`, a class name; its `confidence`; and `unfamiliar`.

        `unfamiliar` is True for a row unlike the training rows, and None if the model cannot tell.
        `top` adds `prediction_2`, `confidence_2` and so on.
        A model of a number predicts a float, with a confidence of None.
        A row with no input gets None for all.
        A model of a raw log takes readings, and answers for each window, with its `start` and `end`.
        """
        return [{**row, **answer_of(each, self.task, top)} for row, each in self.predictions(rows)]

    def predictions(
        self, rows: Iterable[Mapping[str, Any]], *, keep_features: bool = False
    ) -> list[tuple[Mapping[str, Any], Prediction | None]]:
        """Each row or window, with None if it has no input."""
        rows = list(rows)
        if not all(isinstance(row, Mapping) for row in rows):
            raise InputError('predict takes a list of dicts, such as [{"text": "..."}].')
        if not rows:
            return []
        rows = window_records(rows, self.task)
        usable = self.answerable(self._stored(rows))
        found = self.classify(list(usable.values()), keep_features=keep_features)
        by_row = dict(zip(usable, found, strict=True))
        return [(row, by_row.get(at)) for at, row in enumerate(rows)]

    def _stored(self, rows: Sequence[Mapping[str, Any]]) -> dict[int, Inputs]:
        task = self.task
        wanted = set(map(spelling, task.columns))
        numeric = wanted - set(map(spelling, task.categories)) if task.kind == "numbers" else set()
        records = []
        for number, row in enumerate(rows, 1):
            names = {key: spelling(str(key)) for key in row}
            if wanted.intersection(names.values()):  # then a key that it lacks is likely misspelt
                require(f"The input's row {number}", list(map(str, row)), task.columns)
            record = {key: typed(cell) if names[key] in numeric else cell for key, cell in row.items()}
            records.append((number, record))
        table = table_of_records("The input", records, task.columns)
        usable, faults = stored_inputs(table, task)
        if task.kind == "image":
            cells = table.column(task.columns[0])
            if any(at not in usable and not is_blank(cell) for at, cell in enumerate(cells)):
                raise InputError(f"{faults[0]} Give an image's path, its bytes or a Pillow image.")
        for fault in faults:
            log.warning("Skipped %s", fault)
        return usable
