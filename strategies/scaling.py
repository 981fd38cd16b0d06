"""Standardise numeric inputs from sums over every device."""

import numpy as np

from fewfed.common.protocol.scaling import Scale
from fewfed.common.stats.spread import mean_and_spread
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State

_ROUNDING = 2.0**-24  # of the float32 in which values are read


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
        mean, spread = mean_and_spread(sums.counts, sums.sums, sums.squares)
        # A constant channel's weights are never trained, so it gets a spread of 0, which mutes it.
        scale = np.stack([mean, np.where(spread > _ROUNDING * abs(mean), spread, 0)])
        found = {"input_logs" if logs else "input_scale": scale.astype(np.float32)}
        return state.but(model=state.model.but(**found))

    def estimate(self, device: Workload) -> Work:
        return Work(scored=self._logs * self.most_rounds * (device.gold + device.pool))
