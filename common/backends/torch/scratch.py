"""Small networks that are trained from scratch, with static batch norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fewfed.common.backends.torch.batches import Batch
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.backends.torch.work import counted
from fewfed.common.models.source import Source
from fewfed.common.portable.model import BODY
from fewfed.common.portable.networks import StaticNorm
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune


@dataclass(frozen=True)
class Sample:
    values: np.ndarray
    length = 1


class Network(Classifier):
    """A body that maps a stack of samples to features, under a linear head."""

    block = 256

    def __init__(
        self,
        source: Source,
        task: Task,
        tune: Tune,
        seed: int,
        body: Callable[[], nn.Module],
        shape: Sequence[int],
    ) -> None:
        super().__init__(source, task, tune)
        with torch.random.fork_rng(devices=[]):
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
        features = self.body(tensor).float()
        with torch.autocast(self.device.type, enabled=False):
            return self.head(features), features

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
