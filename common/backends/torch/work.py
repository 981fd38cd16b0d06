"""Floating-point operations, counted from a model's shape, so that costs do not depend on a clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode


@torch.no_grad()
def counted(function: Callable[[Tensor], Tensor], inputs: Tensor) -> tuple[Tensor, int]:
    """The function's output, and the operations of its matrix products and convolutions."""
    with FlopCounterMode(display=False) as counter:
        return function(inputs), counter.get_total_flops()


@dataclass(frozen=True)
class LayerWork:
    width: int
    matrix_values: int  # each costs a multiplication and an addition per token
    trained_values: int  # those that also need a gradient of their own

    @classmethod
    def of(cls, layer: nn.Module, width: int) -> "LayerWork":
        matrices = [tensor for tensor in layer.parameters() if tensor.ndim == 2]
        trained = [tensor for tensor in matrices if tensor.requires_grad]
        return cls(width, sum(map(nn.Parameter.numel, matrices)), sum(map(nn.Parameter.numel, trained)))

    def flops(self, length: int, *, backward: bool, mask_only: bool) -> int:
        """Of one text. With `mask_only`, every token needs a key and a value, and one needs the rest."""
        queries = 1 if mask_only else length
        keys_and_values = 2 * self.width**2
        products = 2 * (length * keys_and_values + queries * (self.matrix_values - keys_and_values))
        attention = 4 * queries * length * self.width
        if not backward:
            return products + attention
        return 2 * products + products * self.trained_values // self.matrix_values + 3 * attention


def flops(layers: Sequence[LayerWork], lengths: Sequence[int], *, backward: bool, ends_at_mask: bool) -> int:
    """Embeddings and heads, under a hundredth of the whole, are left out."""
    return sum(
        layer.flops(length, backward=backward, mask_only=ends_at_mask and at == len(layers))
        for at, layer in enumerate(layers, 1)
        for length in lengths
    )
