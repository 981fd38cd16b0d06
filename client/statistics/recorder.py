"""From the served model's predictions to the sums that a device keeps."""

import logging
import math
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from fewfed.client.statistics.tally import Change, Tally
from fewfed.common.data.examples import Inputs
from fewfed.common.models.bundle import read_task, read_tensors
from fewfed.common.models.model import Prediction
from fewfed.common.models.reference import PARTS
from fewfed.common.protocol.statistics import FEWEST_ROWS
from fewfed.common.seeds import generator, sample
from fewfed.common.stats.moments import unit_rows
from fewfed.common.stats.serving import WIDTH, Source, Sums

log = logging.getLogger(__name__)
_FARTHEST = 4.0  # standard deviations, so that one absurd row cannot move a mean far
_KEPT_FILES, _FILE_SAMPLE = 32, 1000
_COUNT, _ROWS, _CONFIDENCE, _UNFAMILIAR, _SQUARES, _AGREED, _UNKNOWN, _MIX = range(8)  # in `Sums.vector`


class Recorder:
    def __init__(self, tally: Tally, model: Path, level: int | None) -> None:
        """`model` is the served folder. A level's features are its own, and would not add up with others'."""
        self._tally, self._model, self._task = tally, model.name, read_task(model)
        self._places = {name: at for at, name in enumerate(self._task.classes)}
        self._classes, self._complained = len(self._places) or PARTS, False
        self._size, tensors = Sums.size(self._classes), read_tensors(model)
        self._centre, self._axes = tensors.get("usual_centre"), tensors.get("usual_axes")
        if self._centre is not None and self._axes is not None:  # as the features are, or each row would cast
            self._centre, self._axes = self._centre.astype(np.float32), self._axes[:, :WIDTH]
        self._levelled = level is not None

    def record(self, source: Source, predictions: Sequence[Prediction], count: int | None = None) -> None:
        """Of all the rows, or of a sample of `count`."""
        if predictions:
            self._add(source, partial(self._sum, predictions, count or len(predictions)))

    def record_labels(
        self, predictions: Sequence[Prediction], labels: Sequence[str | None], count: int
    ) -> None:
        """A label is None if the model lacks its class. A number agrees if it is in the same part."""

        def change(total: list[float]) -> None:
            total[_COUNT] += count
            total[_ROWS] += len(labels)
            total[_UNKNOWN] += labels.count(None)
            for each, label in zip(predictions, labels, strict=True):
                total[_AGREED] += label is not None and self._place(each.value) == self._place(label)

        if labels:
            self._add("labelled", change)

    def sample_of_file(self, rows: Sequence[Inputs]) -> tuple[list[int], int]:
        """The positions to sum, among the rows that an earlier file did not begin with, and their number.

        If a growing file counted whole each day, the difference of two totals would be its new rows.
        """
        new = range(self._repeated(rows), len(rows))
        return some_of(new, _FILE_SAMPLE), len(new)

    def _repeated(self, rows: Sequence[Inputs]) -> int:
        checksums = [0]
        for row in rows:
            checksums.append(zlib.crc32("\0".join(row).encode(errors="replace"), checksums[-1]))
        if len(checksums) <= FEWEST_ROWS:
            return 0
        try:
            with self._tally.noting(self._model) as notes:
                known = [(size, own) for size, own in notes.files if checksums[size : size + 1] == [own]]
                others = [each for each in notes.files if each not in known]
                notes.files = [*others, (len(checksums) - 1, checksums[-1])][-_KEPT_FILES:]
        except OSError as error:
            self._complain(error)
            return len(checksums) - 1
        return max(known)[0] if known else 0

    def _sum(self, predictions: Sequence[Prediction], count: int, total: list[float]) -> None:
        """It is plain Python, since on one row numpy's overhead would cost more."""
        total[_COUNT] += count
        total[_ROWS] += len(predictions)
        for each in predictions:
            total[_MIX + self._place(each.value)] += 1
            total[_CONFIDENCE] += 0 if each.probabilities is None else max(each.probabilities.tolist())
            total[_UNFAMILIAR] += bool(each.unfamiliar)
            if each.features is not None and not self._levelled:
                for at, value in enumerate(self._reduced(each.features), _MIX + self._classes):
                    if not -_FARTHEST < value < _FARTHEST:
                        value = math.copysign(_FARTHEST, value)
                    total[at] += value
                    total[_SQUARES] += value * value

    def _reduced(self, features: np.ndarray) -> list[float]:
        """Without a reference, along random axes that every device draws alike."""
        if self._axes is None:
            self._axes = generator("statistics").standard_normal((len(features), WIDTH))
        features = unit_rows(features[None])[0] if self._centre is None else features - self._centre
        return (features @ self._axes).tolist()

    def _place(self, value: str | float) -> int:
        if not self._task.range:
            return self._places[str(value)]
        low, high = self._task.range
        return min(PARTS - 1, max(0, int(PARTS * (float(value) - low) / (high - low))))

    def _add(self, source: Source, change: Change) -> None:
        try:
            self._tally.add(self._model, source, self._size, change)
        except OSError as error:  # a full disk must not cost an app its answer
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        if not self._complained:
            log.warning("Serving statistics cannot be kept: %s", error)
        self._complained = True


def some_of(ids: Sequence[int], most: int) -> list[int]:
    """Not evenly spaced, since rows may come in a cycle."""
    return [ids[at] for at in sample(len(ids), most, 0, "statistics")]
