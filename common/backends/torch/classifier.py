"""An encoder that gradients can train: rows become batches, in a view, and batches become logits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fewfed.common.backends.torch import batches
from fewfed.common.backends.torch.batches import SCORING_TOKENS, Batch, in_parts, stored_type, uses_bf16
from fewfed.common.data.examples import Inputs
from fewfed.common.models.encoder import Embedded, Encoder
from fewfed.common.models.features import NO_CHANCE, Features
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View

_RUNTIME_BYTES = 430e6  # Python, torch, transformers and a tokenizer
_COPIES_OF_TRAINED = 10  # with gradients, AdamW's two moments, and the messages in and out
_MARGIN = 1.05
_DEPTH_AT_FULL_RATE = 12  # more layers of biases must each move less


class Classifier(Encoder, nn.Module):
    """Whenever gradients are on it uses dropout and batch statistics, unless it is `in_eval_mode`."""

    cut = 0  # frozen layers, whose output is cached
    frozen_width = 0
    in_eval_mode = False
    trainable: dict[str, nn.Parameter]

    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__(source, task, tune)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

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

    def embed(self, rows: Sequence[Inputs], precision: str) -> Embedded:
        return self.score(Features(self, rows, precision), range(len(rows)), "none", NO_CHANCE)

    @torch.no_grad()
    def score(
        self, rows: Features, block: Sequence[int], view: View, random: np.random.Generator
    ) -> Embedded:
        ready = batches.prepared_block(rows, block)
        parts = in_parts([each.item for each in ready], SCORING_TOKENS)
        with self.autocast(rows.precision):
            outputs = [self(*batches.batch(rows, ready[part], view, random)) for part in parts]
        logits, features = (torch.cat(each).float().cpu().numpy() for each in zip(*outputs, strict=True))
        return features, logits

    def vectors(self, rows: Features) -> Iterator[np.ndarray]:
        """The mean of the frozen layers' output, if there are any, which spares the tuned ones."""
        if not self.cut:
            yield from super().vectors(rows)
            return
        for block in rows.blocks():
            for row in batches.prepared_block(rows, block):
                values = np.frombuffer(row.frozen, stored_type(rows.precision))
                yield values.reshape(-1, self.frozen_width).mean(0, np.float32)
            rows.callback.advance(block.stop, len(rows))

    def cache_space(self, precision: str) -> str:
        rounding = f"Precision(bf16={uses_bf16(precision, self.device)}, stored={stored_type(precision)})"
        return f"{self.source.fingerprint} {self.source.reading} {self.cut} {rounding}"  # as in format 1

    def autocast(self, precision: str) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=uses_bf16(precision, self.device))

    def for_training(self) -> "Classifier":
        return self

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def flops_per_row(self, rows: Sequence[Inputs]) -> tuple[float, float, float]:
        features, readings = Features(self, rows), [self.work.flops]
        ready = batches.prepared_block(features, range(len(rows)))
        for training in (False, True):
            readings.append(self.work.flops)
            with torch.set_grad_enabled(training), self.eval_mode():
                for row in ready:
                    self(*batches.batch(features, [row]))
        return tuple((np.diff([*readings, self.work.flops]) / len(rows)).tolist())

    def adam_rate(self, name: str) -> float:
        """The usual learning rate of one of `trainable`."""
        if name.startswith("head.") or "lora_" in name or not self.source.pretrained:
            return 1e-3
        weight_moves = name.removesuffix("bias") + "weight" in self.trainable
        if self.tune.rule == "all" or weight_moves:
            return 2e-5
        return 2e-3 * min(1, _DEPTH_AT_FULL_RATE / self.tuned_depth)

    @property
    def frozen_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.parameters() if not tensor.requires_grad)

    def worker_bytes(self, batch: int) -> int:
        trained = _COPIES_OF_TRAINED * sum(tensor.nbytes for tensor in self.trainable.values())
        return round(_MARGIN * (_RUNTIME_BYTES + self.frozen_bytes + trained + self._activation_bytes(batch)))

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        before, self.in_eval_mode = self.in_eval_mode, True
        try:
            yield
        finally:
            self.in_eval_mode = before

    def variants(self, examples: Sequence[Inputs], count: int, random: np.random.Generator) -> list[Inputs]:
        """Others like these, which need not have the same labels."""
        raise NotImplementedError

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        return {}, {name: tensor.detach().cpu().numpy() for name, tensor in self.head.named_parameters()}

    def measure(self, batch: Batch) -> Arrays:
        """The model's `statistics` on this batch, if it normalises by any."""
        return {}

    @torch.no_grad()
    def load(self, model: Arrays) -> None:
        parts = self.named(model["weights"]).values()
        for tensor, values in zip(self.trainable.values(), parts, strict=True):
            tensor.copy_(torch.tensor(values))

    def tensors(self, flat: np.ndarray) -> dict[str, Tensor]:
        """By torch's names."""
        parts = zip(self.trainable, self.named(flat).values(), strict=True)
        return {name: torch.tensor(values, device=self.device) for name, values in parts}

    def weights(self) -> np.ndarray:
        return flattened(self.trainable.values())

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {self.own_name(name): tuple(tensor.shape) for name, tensor in self.trainable.items()}

    def _activation_bytes(self, batch: int) -> int:
        return 0

    def _add_head(self) -> None:
        self.head = nn.Linear(self.feature_width, self.task.outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _under_head(self, features: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            return self.head(features := features.float()), features

    def _settle(self) -> None:
        """Call once every parameter exists and knows whether it moves."""
        self.to(self.device)
        ordered = sorted(self.named_parameters(), key=lambda named: self.own_name(named[0]))
        self.trainable = {name: tensor for name, tensor in ordered if tensor.requires_grad}


def flattened(tensors: Iterable[Tensor]) -> np.ndarray:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu().numpy()


@torch.no_grad()
def counted(function: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, int]:
    """The function's output, and the operations of its matrix products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        return function(inputs), counter.get_total_flops()
