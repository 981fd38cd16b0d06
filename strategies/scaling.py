"""Standardise numeric inputs from sums over every device."""

from fewfed.common.protocol.scaling import Scale
from fewfed.common.stats.spread import input_scale
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State


class Scaling(Stage):
    """With `logs`, a first round finds each input's order of magnitude, by which the model compresses it."""

    name = "scale"

    def __init__(self, *, logs: bool) -> None:
        self._logs, self.most_rounds = logs, 1 + logs

    def round(self, state: State) -> Steps[State]:
        logs = self._logs and not state.round
        total = yield from ask_sum(state, Scale(logs=logs), state.clients)
        state, sums = state.accepting(total.senders).but(round=state.round + 1), total.sums
        if sums.counts.max(initial=0) < 2:  # as when a stream has yet to begin
            return state
        found = {"input_logs" if logs else "input_scale": input_scale(sums.counts, sums.sums, sums.squares)}
        return state.but(model=state.model.but(**found))

    def estimate(self, device: Workload) -> Work:
        return Work(scored=self._logs * self.most_rounds * (device.gold + device.pool))
