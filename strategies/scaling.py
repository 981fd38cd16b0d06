"""Standardise numeric inputs from sums over every device."""

import numpy as np

from fewfed.common.stats.spread import pooled
from fewfed.strategies.core.exchange import Steps, ask
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State

_ROUNDING = 2.0**-24  # of the float32 in which values are read


class Scaling(Stage):
    name = "scale"

    def __init__(self) -> None:
        super().__init__(1)

    def round(self, state: State) -> Steps[State]:
        shape = 3, state.model["input_scale"].shape[1]
        replies = yield from ask(state, "scale", state.clients, shapes={"sums": shape})
        count, mean, squares = pooled(
            [np.zeros(shape), *(reply.arrays["sums"] for reply in replies.values())]
        )
        spread = np.sqrt(squares / np.maximum(count, 1))
        # A constant channel's weights are never trained, so it gets a spread of 0, which mutes it.
        scale = np.stack([mean, np.where(spread > _ROUNDING * abs(mean), spread, 0)])
        if count.max() < 2:  # as when a stream has yet to begin
            scale = state.model["input_scale"]
        return state.accepting(replies).but(
            model=state.model | {"input_scale": scale.astype(np.float32)}, round=1
        )
