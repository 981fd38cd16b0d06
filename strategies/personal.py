"""A last round, in which each device adapts the model to its own labels and keeps the result."""

from dataclasses import dataclass
from typing import Any

from fewfed.common.protocol.payload import SERVER
from fewfed.common.protocol.personal import Adapt
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, note


@dataclass(frozen=True)
class _Outcome:
    figures: dict[str, float] | None = note()


class Personalising(Stage):
    """Only counts come back: of held-out labels, and of those right before and after."""

    name = "personal"

    def round(self, state: State) -> Steps[State]:
        total = yield from ask_sum(state, Adapt(), state.clients.keys() - {SERVER})
        state, sums = state.accepting(total.senders).but(round=1), total.sums
        if not sums.held_out:
            return state
        counts = {"devices": round(sums.devices), "held_out": round(sums.held_out)}
        scores = {"accuracy": sums.before / sums.held_out, "personal_accuracy": sums.after / sums.held_out}
        return state.keeping(_Outcome(counts | scores))

    def findings(self, state: State) -> dict[str, Any]:
        return {"personal_models": state.recall(_Outcome).figures}

    def estimate(self, device: Workload) -> Work:
        return Work(device.gold, trained=4 * device.gold * device.recipe.personal.epochs, down=device.weights)
