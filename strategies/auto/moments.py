"""The moment head as a stage: each round is one exchange of sums with every holder."""

from typing import Any

import numpy as np

from fewfed.common.protocol.payload import Arrays
from fewfed.strategies.auto import fit
from fewfed.strategies.core.exchange import Steps, ask
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State


class Moments(Stage):
    """Hands on, as the fork "unfitted", a head that has not seen the validation fold."""

    name = "moments"

    def __init__(self, classes: int) -> None:
        super().__init__(fit.MAX_EXCHANGES)
        self._classes = classes

    def round(self, state: State) -> Steps[State]:
        memory = state.memory or fit.start(self._classes)
        replies = yield from ask(state.with_head({}), "sums", state.clients, arrays=fit.request(memory))
        memory = fit.absorb(memory, {name: reply.arrays for name, reply in replies.items()})
        state = state.accepting(replies).but(memory=memory, round=state.round + 1, done=fit.finished(memory))
        unfitted = state.bare().but(model=_with_head(state, fit.held_out_head(memory)))
        return state.but(model=_with_head(state, fit.head(memory)), forks={"unfitted": unfitted})

    def gold_only(self, state: State) -> Arrays | None:
        head = fit.gold_only_head(state.memory) if state.memory else None
        return _with_head(state, head) if head else None

    def findings(self, state: State) -> dict[str, Any]:
        estimate, shares = fit.estimate(state.memory), fit.class_shares(state.memory)
        return {
            "estimated_accuracy": estimate and estimate.accuracy,
            "estimated_accuracy_interval": estimate and [estimate.low, estimate.high],
            "class_shares": None if shares is None else shares.tolist(),
        }


def _with_head(state: State, head: fit.Head | None) -> Arrays:
    model = state.with_head({}).model
    if head is None:
        return model
    if head.basis:
        model = model | {"head_centre": head.basis[0], "head_projection": head.basis[1]}
    return model | {
        "head_weight": head.weight,
        "head_bias": head.bias,
        "prompt_weight": np.array([head.prompt_weight]),
    }
