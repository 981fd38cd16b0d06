"""What the rest of fewfed sees of a task: rows become batches, in a view, and batches become logits."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fewfed.common.backends.torch.names import own_name
from fewfed.common.backends.torch.work import Counter
from fewfed.common.data.examples import Inputs
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View


class Item(Protocol):
    """One encoded example. Where layers are frozen, its `str` is its key in the cache."""

    @property
    def length(self) -> int:
        """Its tokens or patches, which bound the memory of a pass."""


class Batch(NamedTuple):
    """The arguments of `Classifier.forward`."""

    items: Sequence[Any]
    tensor: Tensor | None  # what the lowest tuned layer reads, if not the items themselves


class Classifier(nn.Module):
    """Its trainable tensors travel as one flat float32 vector, in the order of our own names for them.

    Whenever gradients are on it uses dropout and batch statistics, unless it is `in_eval_mode`.
    """

    cut = 0  # frozen layers, whose output is cached
    frozen_width = 0
    tuned_depth = 1
    block = 16  # examples that are scored together
    fast = True
    in_eval_mode = False
    family: str | None = None  # of the pretrained model, where it matters to `own_name`
    feature_width: int
    trainable: dict[str, nn.Parameter]

    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__()
        self.source, self.task, self.tune = source, task, tune
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.work = Counter()

    def encode(self, inputs: Inputs) -> Item:
        raise NotImplementedError

    def frozen(self, items: Sequence[Any]) -> list[Tensor]:
        """Each item's [positions, `frozen_width`] output of the layers below the cut."""
        raise NotImplementedError

    def collate(
        self, items: Sequence[Any], frozen: Tensor | None, view: View, random: np.random.Generator
    ) -> Batch:
        """`frozen` joins the items' `frozen` outputs, and is None where the cut is 0."""
        raise NotImplementedError

    def forward(self, items: Sequence[Any], tensor: Tensor | None) -> tuple[Tensor, Tensor]:
        """Class logits and features."""
        raise NotImplementedError

    def mixed(self, first: Batch, second: Batch, share: float) -> tuple[Tensor, Tensor]:
        """Mixup. Inputs of different lengths cannot be mixed, so by default their last features are."""
        (logits, features), (other_logits, other_features) = self(*first), self(*second)
        return other_logits.lerp(logits, share), other_features.lerp(features, share)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        before, self.in_eval_mode = self.in_eval_mode, True
        try:
            yield
        finally:
            self.in_eval_mode = before

    def noise(self) -> Inputs:
        """A fixed, meaningless example."""
        raise NotImplementedError

    def variants(self, examples: Sequence[Inputs], count: int, random: np.random.Generator) -> list[Inputs]:
        """Others like these, which need not have the same labels."""
        raise NotImplementedError

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        """Write the body, and return the settings and head's arrays that `portable.model.Model` reads."""
        return {}, {name: tensor.detach().cpu().numpy() for name, tensor in self.head.named_parameters()}

    def measure(self, batch: Batch) -> Arrays:
        """The model's `statistics` on this batch, if it normalises by any."""
        return {}

    def load(self, model: Arrays) -> None:
        with torch.no_grad():
            for name, values in self.named(model["weights"]).items():
                self.trainable[name].copy_(torch.tensor(values))

    def loaded(self) -> Arrays:
        """What `load` would need to restore this classifier."""
        return {"weights": self.weights()}

    def tensors(self, flat: np.ndarray) -> dict[str, Tensor]:
        return {name: torch.tensor(values, device=self.device) for name, values in self.named(flat).items()}

    def weights(self) -> np.ndarray:
        return torch.cat([tensor.detach().flatten() for tensor in self.trainable.values()]).cpu().numpy()

    def named(self, weights: np.ndarray) -> Arrays:
        """Views of a flat vector, by tensor name."""
        ends = np.cumsum([tensor.numel() for tensor in self.trainable.values()])
        parts = zip(self.trainable.items(), np.split(weights, ends[:-1]), strict=True)
        return {name: part.reshape(tuple(tensor.shape)) for (name, tensor), part in parts}

    def own_name(self, name: str) -> str:
        return own_name(name, self.family)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the flat vector's parts, in order, by our own names."""
        return {self.own_name(name): tuple(tensor.shape) for name, tensor in self.trainable.items()}

    @property
    def layout(self) -> str:
        """Equal for two classifiers only if each can read the other's flat vector."""
        return hashlib.sha256(str(self.shapes).encode()).hexdigest()[:16]

    def _add_head(self) -> None:
        self.head = nn.Linear(self.feature_width, self.task.outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _settle(self) -> None:
        """Call once every parameter exists and knows whether it moves."""
        self.to(self.device)
        ordered = sorted(self.named_parameters(), key=lambda named: self.own_name(named[0]))
        self.trainable = {name: tensor for name, tensor in ordered if tensor.requires_grad}
