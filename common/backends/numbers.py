"""The back end of `kernel` and `summary`: fixed features of numbers, with nothing to train."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fewfed.common.data.examples import Inputs
from fewfed.common.data.numbers import channels_of
from fewfed.common.models.encoder import Embedded, Encoder
from fewfed.common.models.source import Source
from fewfed.common.portable.number_features import compressed, features, log_magnitudes, measures
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune
from fewfed.common.seeds import generator

_WIDTH = 256  # cosines fill what the measures leave of it
_FREQUENCIES = 0.3, 3.0  # in radians per standard deviation: from nearly straight to a wave in two
_VALUES_AT_ONCE = 2**18
_FLOPS_PER_VALUE = 100  # of a summary, roughly: moments, a sort and a Fourier transform


class NumberEncoder(Encoder):
    """The model holds its random waves, so that no device has to draw the same ones."""

    block = 256

    def __init__(self, source: Source, task: Task, tune: Tune, seed: int = 0) -> None:
        super().__init__(source, task, tune)
        self._channels = channels_of(task)
        blank = measures(source.name, self._channels, np.zeros((1, *self._channels.shape)))
        words = self._channels.word_counts[self._channels.word_counts > 0]
        weights = np.concatenate([np.ones(len(blank) - len(words)), words**-0.5])  # a column counts once
        neutral = np.array([[0], [1]], np.float32).repeat(len(blank), axis=1)
        self._arrays = {"input_logs": neutral, "input_scale": neutral, **_waves(weights, seed)}
        self.feature_width = features(blank, self._arrays).shape[1]

    def embed(self, rows: Sequence[Inputs], precision: str) -> Embedded:
        self.work.flops += 2 * len(rows) * self._arrays["wave_directions"].size
        return features(self._measures(rows), self._arrays).astype(np.float32), None

    def unscaled(self, rows: Sequence[Inputs], *, logs: bool = False) -> np.ndarray:
        measured = self._measures(rows)
        return log_magnitudes(measured) if logs else compressed(measured, self._arrays)

    def flops_per_row(self, rows: Sequence[Inputs]) -> tuple[float, float, float]:
        """Features are not cached, so every pass computes them."""
        return 0, super().flops_per_row(rows)[0], 0

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        """It has no head of its own, only the closed-form one."""
        weight = np.zeros((self.task.outputs, self.feature_width), np.float32)
        return {"network": self.source.name}, {"weight": weight, "bias": weight[:, 0]}

    def load(self, model: Arrays) -> None:
        self._arrays = {name: model[name] for name in self._arrays}

    def loaded(self) -> Arrays:
        return super().loaded() | self._arrays

    def _measures(self, rows: Sequence[Inputs]) -> np.ndarray:
        channels, name = self._channels, self.source.name
        size = math.prod(channels.shape)
        self.work.flops += len(rows) * size * (_FLOPS_PER_VALUE if name == "summary" else 1)
        step = max(1, _VALUES_AT_ONCE // size)
        parts = (list(map(channels.values, rows[at : at + step])) for at in range(0, len(rows), step))
        return np.hstack([measures(name, channels, np.stack(part)) for part in parts])


def _waves(weights: np.ndarray, seed: int) -> Arrays:
    """Directions come in orthogonal sets, which cover the measures more evenly than independent ones."""
    random, size = generator(seed, "waves"), len(weights)
    count = max(_WIDTH - size, 0)
    sets = [np.linalg.qr(random.standard_normal((size, size)))[0] for _ in range(0, count, size)]
    directions = np.hstack([np.empty((size, 0)), *sets])[:, :count] * weights[:, None]
    waves = [np.geomspace(*_FREQUENCIES, count), random.uniform(0, 2 * np.pi, count)]
    return {"wave_directions": directions.astype(np.float32), "waves": np.array(waves, np.float32)}
