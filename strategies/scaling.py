"""Standardise numeric inputs from sums over every device."""

import numpy as np

from fewfed.common.protocol.scaling import Scale
from fewfed.common.stats.spread import mean_and_spread
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State

_ROUNDING = 2.0**-24  # of the float32 in which values are read


class Scaling(Stage):
    name = "scale"

    def round(self, state: State) -> Steps[State]:
        total = yield from ask_sum(state, Scale(), state.clients)
        state, sums = state.accepting(total.senders).but(round=1), total.sums
        if sums.counts.max(initial=0) < 2:  # as when a stream has yet to begin
            return state
        mean, spread = mean_and_spread(sums.counts, sums.sums, sums.squares)
        # A constant channel's weights are never trained, so it gets a spread of 0, which mutes it.
        scale = np.stack([mean, np.where(spread > _ROUNDING * abs(mean), spread, 0)])
        return state.but(model=state.model.but(input_scale=scale.astype(np.float32)))

    def estimate(self, device: Workload) -> Work:
        return Work()
