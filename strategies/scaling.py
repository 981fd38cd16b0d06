"""Standardise numeric inputs from sums over every device."""

import numpy as np

from fewfed.common.numbers.spread import pooled
from fewfed.strategies.exchange import Steps, ask
from fewfed.strategies.stage import Stage
from fewfed.strategies.state import State


class Scaling(Stage):
    name = "scale"

    def __init__(self) -> None:
        super().__init__(1)

    def round(self, state: State) -> Steps[State]:
        shape = 3, state.model["input_scale"].shape[1]
        replies = yield from ask(state, "scale", state.holders, shapes={"sums": shape})
        count, mean, squares = pooled(
            [np.zeros(shape), *(reply.arrays["sums"] for reply in replies.values())]
        )
        spread = np.sqrt(squares / np.maximum(count, 1))
        scale = np.stack([mean, np.where(spread > 1e-6 * abs(mean), spread, 1)])  # a constant column stays 0
        return state.accepting(replies).but(
            model=state.model | {"input_scale": scale.astype(np.float32)}, round=1
        )
