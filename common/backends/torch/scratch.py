"""The built-in networks for images and numbers, which are trained from scratch with static batch norm."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fewfed.common.backends.torch.batches import Batch
from fewfed.common.backends.torch.classifier import Classifier, counted
from fewfed.common.backends.torch.image.views import viewed
from fewfed.common.data.examples import Inputs
from fewfed.common.data.numbers import channels_of
from fewfed.common.data.pictures import pixels_of
from fewfed.common.models.source import NETWORK_SIDE, Source
from fewfed.common.portable.model import BODY
from fewfed.common.portable.networks import IMAGE_BODIES, NUMBER_BODIES, StaticNorm
from fewfed.common.portable.values import scaled
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View

Body = Callable[[], nn.Module]
_NOISE = {"weak": 0.03, "strong": 0.15}  # in units of the scaled values
_HIDDEN_SHARE = 0.2  # of a strong view's columns, or of its time


@dataclass(frozen=True)
class Sample:
    values: np.ndarray
    length = 1


class Network(Classifier):
    """A body that maps a stack of samples to features, under a linear head."""

    block = 256

    def __init__(
        self, source: Source, task: Task, tune: Tune, seed: int, body: Body, shape: Sequence[int]
    ) -> None:
        super().__init__(source, task, tune)
        torch.manual_seed(seed if tune.rule == "all" else 0)  # a frozen body is rebuilt, never sent
        self.body = body().requires_grad_(tune.rule == "all")
        features, body_flops = counted(self.body, torch.zeros(1, *shape))
        self.feature_width = features.shape[1]
        self.head = nn.Linear(self.feature_width, task.outputs)
        self._flops = body_flops + 2 * self.head.weight.numel()
        self._norms = [module for module in self.body.modules() if isinstance(module, StaticNorm)]
        self._settle()

    def forward(self, items: Sequence[Any], tensor: Tensor | None) -> tuple[Tensor, Tensor]:
        backward = torch.is_grad_enabled() and self.tune.rule == "all"
        self.work.flops += len(items) * self._flops * (3 if backward else 1)
        for norm in self._norms:
            norm.learning = torch.is_grad_enabled() and not self.in_eval_mode
        return self._under_head(self.body(tensor))

    def mixed(self, first: Batch, second: Batch, share: float) -> tuple[Tensor, Tensor]:
        assert first.tensor is not None and second.tensor is not None
        return self(first.items, second.tensor.lerp(first.tensor, share))

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        (folder / BODY).write_bytes(safetensors.torch.save(self.body.state_dict()))
        return {"network": self.source.name}, super().export(folder)[1]

    @torch.no_grad()
    def measure(self, batch: Batch) -> Arrays:
        if not self._norms:
            return {}
        try:
            for norm in self._norms:
                norm.measuring = True
            self(*batch)
        finally:
            for norm in self._norms:
                norm.measuring = False
        return {"statistics": self.loaded()["statistics"]}

    def load(self, model: Arrays) -> None:
        super().load(model)
        if self._norms:
            parts = torch.tensor(model["statistics"]).split([len(norm.mean) for norm in self._norms], dim=1)
            for norm, (mean, variance) in zip(self._norms, parts, strict=True):
                norm.mean.copy_(mean)
                norm.variance.copy_(variance)

    def loaded(self) -> Arrays:
        pairs = [torch.stack([norm.mean, norm.variance]) for norm in self._norms]
        return super().loaded() | ({"statistics": torch.cat(pairs, dim=1).cpu().numpy()} if pairs else {})


class ImageNetwork(Network):
    def __init__(self, source: Source, task: Task, tune: Tune, seed: int) -> None:
        super().__init__(source, task, tune, seed, IMAGE_BODIES[source.name], (3, NETWORK_SIDE, NETWORK_SIDE))

    def encode(self, inputs: Inputs) -> Sample:
        return Sample(pixels_of(inputs[0], NETWORK_SIDE, self.source.reading))

    def collate(
        self, items: Sequence[Sample], frozen: Tensor | None, view: View, random: np.random.Generator
    ) -> Batch:
        pixels = viewed(np.stack([item.values for item in items]), view, random, flip=self.task.flip)
        return Batch(items, torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) / 64.0 - 2)

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        settings, head = super().export(folder)
        scale = np.array([[128], [64]], np.float32) / 255  # as in `collate`
        settings |= {"side": NETWORK_SIDE, "reading": asdict(self.source.reading)}
        return settings, head | {"input_scale": scale}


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
            shifts = random.integers(-(length // 8), length // 8 + 1, (count, 1, 1))
            values = np.take_along_axis(values, (np.arange(length) + shifts) % length, axis=2)
            values += _NOISE[view] * random.standard_normal(values.shape, np.float32)
        if view == "strong" and length > 1:
            values *= (np.arange(length) / length + random.random((count, 1, 1))) % 1 >= _HIDDEN_SHARE
        elif view == "strong":
            values *= random.random((count, columns, 1)) >= _HIDDEN_SHARE
        return Batch(items, torch.from_numpy(values).to(self.device))

    def load(self, model: Arrays) -> None:
        super().load(model)
        self._scale = model["input_scale"]

    def loaded(self) -> Arrays:
        return super().loaded() | {"input_scale": self._scale}
