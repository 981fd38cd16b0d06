"""Scores on gold labels that training leaves out, computed where they lie, and early stopping on them."""

import math
from dataclasses import dataclass

from fewfed.common.protocol.payload import Arrays
from fewfed.strategies.core.exchange import Steps, ask
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State


@dataclass(frozen=True)
class Score:
    mean: float
    error: float  # standard
    count: int


def held_out_score(state: State) -> Steps[Score | None]:
    """The mean probability of the right class. Accuracy itself would move in steps of several points."""
    return _mean(state, "chance")


def held_out_gain(state: State) -> Steps[Score | None]:
    """How much lower the Brier score is than the teacher's, which mere confidence cannot achieve."""
    return _mean(state, "gain")


def _mean(state: State, measure: str) -> Steps[Score | None]:
    """None where fewer than two labels are held out."""
    labelled_clients = [name for name, client in state.clients.items() if client.gold]
    replies = yield from ask(state, "score", labelled_clients, {"measure": measure})
    count, total, squares = (
        sum(reply.fields[key] for reply in replies.values()) for key in ("count", "sum", "squares")
    )
    if count < 2:
        return None
    return Score(total / count, math.sqrt(max(0, squares - total**2 / count) / (count - 1) / count), count)


class EarlyStopping(Stage):
    """Runs `inner`, which holds labels out, until its score stalls. The last round fits every gold label.

    So few labels make the best score partly luck. An earlier model is restored only if it beat the latest by
    a standard error.
    """

    def __init__(self, inner: Stage, refit: Stage, patience: int) -> None:
        super().__init__(inner.most_rounds + 1)
        self.name = inner.name
        self._inner, self._refit, self._patience = inner, refit, patience

    def begin(self, state: State) -> State:
        return self._inner.begin(state)

    def finished(self, state: State) -> bool:
        return state.done or self._refit.finished(state)

    def gold_only(self, state: State) -> Arrays | None:
        return self._inner.gold_only(state)

    def best(self, state: State) -> State:
        if "best" not in state.forks or not state.notes.get("worse"):
            return state
        return state.but(model=state.forks["best"].model, clients=state.clients | state.forks["best"].clients)

    def round(self, state: State) -> Steps[State]:
        if state.notes.get("stalled") or self._inner.finished(state):
            refitted = yield from self._refit.round(self.best(state).noting(trial=None, held_out_score=None))
            return refitted.but(done=True, forks={})
        if "stalled" not in state.notes:
            state = yield from self._judged(state)
        after = yield from self._inner.round(state)
        return after if after.round == state.round else (yield from self._judged(after))

    def _judged(self, state: State) -> Steps[State]:
        score = yield from held_out_score(state)
        if score is None:
            return state.noting(stalled=False)
        if "best" not in state.forks or score.mean > state.notes["best_score"]:
            state = state.noting(best_score=score.mean).but(forks=state.forks | {"best": state.bare()})
        return state.noting(
            held_out_score=score.mean,
            worse=score.mean < state.notes["best_score"] - score.error,
            stalled=state.round - state.forks["best"].round >= self._patience,
        )
