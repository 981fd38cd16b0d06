"""The built-in networks for vectors and series, and their views."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fewfed.common.backends.torch.batches import Batch
from fewfed.common.backends.torch.scratch import Network, Sample
from fewfed.common.data.examples import Inputs
from fewfed.common.data.numbers import channels_of
from fewfed.common.models.source import Source
from fewfed.common.portable.networks import NUMBER_BODIES
from fewfed.common.portable.values import scaled
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View

_NOISE = {"weak": 0.03, "strong": 0.15}  # in units of the scaled values
_HIDDEN_SHARE = 0.2  # of a strong view's columns, or of its time


class NumberNetwork(Network):
    """The model's `input_scale` holds each channel's mean and spread."""

    def __init__(self, source: Source, task: Task, tune: Tune, seed: int) -> None:
        channels = channels_of(task)
        shape = channels.shape
        super().__init__(source, task, tune, seed, partial(NUMBER_BODIES[source.name], *shape), shape)
        self._channels, self._scale = channels, np.array([[0], [1]], np.float32).repeat(shape[0], axis=1)

    def encode(self, inputs: Inputs) -> Sample:
        return Sample(self._channels.values(inputs))

    def collate(
        self, items: Sequence[Sample], frozen: Tensor | None, view: View, random: np.random.Generator
    ) -> Batch:
        """Weak: a little noise, and a shift in time. Strong: more noise, and a fifth of it hidden."""
        values = scaled(np.stack([item.values for item in items]), self._scale)
        count, columns, length = values.shape
        if view != "none":
            times = (
                np.arange(length) + random.integers(-(length // 8), length // 8 + 1, (count, 1, 1))
            ) % length
            values = np.take_along_axis(values, times, axis=2)
            values += _NOISE[view] * random.standard_normal(values.shape, np.float32)
        if view == "strong" and length > 1:
            values *= (np.arange(length) / length + random.random((count, 1, 1))) % 1 >= _HIDDEN_SHARE
        elif view == "strong":
            values *= random.random((count, columns, 1)) >= _HIDDEN_SHARE
        return Batch(items, torch.from_numpy(values).to(self.device))

    def noise(self) -> Inputs:
        task = self.task
        rows = np.random.default_rng(0).standard_normal((len(task.columns), task.length or 1)).tolist()
        return tuple(map(str, rows))  # to a category, an unknown word

    def load(self, model: Arrays) -> None:
        super().load(model)
        self._scale = model["input_scale"]

    def loaded(self) -> Arrays:
        return super().loaded() | {"input_scale": self._scale}
