"""Whether the top layers are enough, judged by how well the opening does on labels that it has not fitted.

With few labels, tuning the top layers ends about where a head on frozen features does. Where that head is
poor, as on entailment, the frozen layers have not kept what the task needs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fewfed.common.boards import FLOWER_BYTES
from fewfed.common.protocol.fes import CentreSums, LeaveOneOut
from fewfed.common.protocol.payload import SERVER
from fewfed.strategies.core.exchange import Steps, Total, ask_sum
from fewfed.strategies.core.state import State, note

_FEWEST_LABELS = 16  # fewer could neither tell, nor teach more layers
_FEWEST_OF_A_CLASS = 4  # on average; with fewer, any head is poor
_ENOUGH = 0.5  # of the way from guessing to no error


@dataclass(frozen=True)
class Verdict:
    deepening: dict[str, Any] | None = note()


@dataclass(frozen=True)
class Deepening:
    """The run's model with `tune.most_layers` tuned."""

    weights: np.ndarray  # as pretrained
    rates: np.ndarray  # Adam's, for each of them
    places: np.ndarray  # among them, of those that `tune.layers` has
    memory_bytes: float  # that each device must have for a worker; 0 where their memory is not known

    def where_needed(self, state: State, gold: Total[CentreSums]) -> Steps[State]:
        """`gold` has the sums that the opening was fitted to. The model's outputs stay as they are."""
        fewest = max(_FEWEST_LABELS, _FEWEST_OF_A_CLASS * len(gold.sums.counts))
        if state.ref.deepened or round(gold.sums.counts.sum()) < fewest:
            return state
        scored = (yield from ask_sum(state, LeaveOneOut.of(gold.sums), gold.senders)).sums
        if round(scored.count) < fewest:
            return state
        accuracy, chance = scored.sum / scored.count, 1 / len(gold.sums.counts)
        needed = accuracy < chance + _ENOUGH * (1 - chance)
        devices = (client for name, client in state.clients.items() if name != SERVER)
        room = (self.memory_bytes + FLOWER_BYTES <= client.memory_bytes for client in devices)
        fits = not self.memory_bytes or all(room)
        state = state.keeping(Verdict({"accuracy": accuracy, "needed": needed, "done": needed and fits}))
        if not (needed and fits):
            return state
        weights = self.weights.copy()
        weights[self.places] = state.model.weights
        return state.but(model=state.model.but(weights=weights), ref=state.ref.deeper())
