"""What a run has learnt of a model, as it is sent and saved."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from fewfed.common.protocol.payload import HEAD, LEVEL, Arrays

NONE = np.empty(0)  # in place of an array that there is no need for
_MEMBER = "member"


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

    def member(self, place: int) -> Self:
        """Of an ensemble, under the names that one model's arrays have. A frozen one may have none."""
        prefix = _prefix(place)
        own = (name for name in self if name.startswith(prefix) and (place or not name.startswith(_MEMBER)))
        arrays = {name[len(prefix) :]: self[name] for name in own}
        return type(self)({"weights": np.empty(0, np.float32)} | arrays)

    def with_heads(self, heads: Sequence[Arrays]) -> Self:
        """One for each member, in place of any that it has."""
        old = {_prefix(place) + name for place in range(len(heads)) for name in HEAD}
        new = {_prefix(place) + name: head[name] for place, head in enumerate(heads) for name in head}
        return type(self)({name: array for name, array in self.items() if name not in old} | new)

    def level(self, depth: int) -> Self:
        """One below the deepest, under the names that one model's arrays have."""
        return type(self)(self.level_head(depth), weights=self[f"{LEVEL}{depth}"])

    def serving(self, depth: int) -> int:
        """The level whose model this one serves: its own, unless `stand_ins` pairs it with another."""
        return int(dict(self.get("stand_ins", NONE).tolist()).get(depth, depth))

    def level_head(self, depth: int) -> Arrays:
        return {name: self[key] for name in HEAD if (key := f"{LEVEL}{depth}.{name}") in self}

    def with_level_head(self, depth: int, head: Arrays) -> Self:
        return self.but(**{f"{LEVEL}{depth}.{name}": array for name, array in head.items()})

    def with_bias(self, bias: np.ndarray) -> Self:
        """Added to the logits."""
        return self.but(head_bias=self.get("head_bias", 0) + bias)


def _prefix(member: int) -> str:
    return f"{_MEMBER}{member}." if member else ""
