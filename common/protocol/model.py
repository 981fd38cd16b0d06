"""What a run has learnt of a model, as it is sent and saved."""

from typing import Self

import numpy as np

from fewfed.common.protocol.payload import HEAD, Arrays

NONE = np.empty(0)  # in place of an array that there is no need for


class Parameters(Arrays):
    """The flat trainable tensors; and, if it has them, batch norm's statistics, an input scale and a head."""

    @property
    def weights(self) -> np.ndarray:
        return self["weights"]

    @property
    def statistics(self) -> np.ndarray:
        """[2, channels] of means and variances."""
        return self.get("statistics", NONE)

    @property
    def input_scale(self) -> np.ndarray:
        """[2, channels] of means and spreads."""
        return self.get("input_scale", NONE)

    @property
    def head(self) -> Arrays:
        return {name: self[name] for name in HEAD if name in self}

    def but(self, **arrays: np.ndarray) -> Self:
        return type(self)(self | arrays)

    def with_head(self, head: Arrays) -> Self:
        """In place of any that it has."""
        return type(self)({name: array for name, array in self.items() if name not in HEAD} | head)

    def with_bias(self, bias: np.ndarray) -> Self:
        """Added to the logits."""
        return self.but(head_bias=self.get("head_bias", 0) + bias)
