"""A last round, in which each device adapts the model to its own labels and keeps the result."""

from typing import Any

from fewfed.common.protocol.payload import SERVER
from fewfed.strategies.core.exchange import Steps, ask
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State


class Personalising(Stage):
    """Only counts come back: of held-out labels, and of those right before and after."""

    name = "personal"

    def __init__(self) -> None:
        super().__init__(1)

    def round(self, state: State) -> Steps[State]:
        replies = yield from ask(state, "adapt", state.clients.keys() - {SERVER})
        trials = [reply.fields for reply in replies.values() if reply.fields["held_out"]]
        held_out, before, after = (
            sum(each[key] for each in trials) for key in ("held_out", "before", "after")
        )
        figures = {"devices": len(trials), "held_out": held_out}
        figures |= {"accuracy": before / held_out, "personal_accuracy": after / held_out} if trials else {}
        return state.accepting(replies).but(round=1).noting(figures=figures if trials else None)

    def findings(self, state: State) -> dict[str, Any]:
        return {"personal_models": state.notes.get("figures")}
