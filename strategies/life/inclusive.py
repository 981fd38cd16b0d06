"""InclusiveFL (Liu et al., KDD 2022): layers shared across all levels, and momentum handed down."""

from itertools import pairwise

import numpy as np

from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.state import State
from fewfed.strategies.life.layers import averaged, handed_down
from fewfed.strategies.life.stage import Levelled, Trained


class Inclusive(Levelled):
    def _combine(self, state: State, trained: Trained) -> Steps[State]:
        yield from ()
        models, beta, handed = self._models(state), self._settings.momentum, {}
        updates = {depth: models[depth] - self._mean(own) for depth, own in trained.replies.items() if own}
        for upper, lower in pairwise(self._levels):
            key = f"handed.{lower.depth}"
            if lower.depth in updates:
                own, momentum = updates[lower.depth], state.memory.get(key)
                if momentum is None:  # zeros, in the top layer alone
                    momentum = handed_down(np.zeros_like(models[upper.depth]), upper, lower)
                updates[lower.depth] = np.where(np.isnan(momentum), own, beta * momentum + (1 - beta) * own)
            if upper.depth in updates:
                handed[key] = handed_down(updates[upper.depth], upper, lower)
        state = self._stepped(state, {depth: models[depth] - update for depth, update in updates.items()})
        state = self._with(state, averaged(self._models(state), self._levels, trained.counts))
        return state.but(memory=state.memory | handed)
