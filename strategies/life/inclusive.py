"""InclusiveFL (Liu et al., KDD 2022): layers shared across all levels, and momentum handed down."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.state import State, arrays
from fewfed.strategies.life.layers import averaged, handed_down
from fewfed.strategies.life.stage import Levelled, Trained


@dataclass(frozen=True)
class _Handed:
    momenta: dict[str, np.ndarray] = arrays("handed.*")  # by the depth that receives it


class Inclusive(Levelled):
    def _combine(self, state: State, trained: Trained) -> Steps[State]:
        yield from ()
        models = self.models(state.model)
        beta = self._settings.momentum
        handed = state.recall(_Handed).momenta
        updates = {depth: models[depth] - mean for depth, mean in trained.means.items()}
        for upper, lower in pairwise(self._levels):
            key = str(lower.depth)
            if lower.depth in updates:
                own, momentum = updates[lower.depth], handed.get(key)
                if momentum is None:  # zeros, in the top layer alone
                    momentum = handed_down(np.zeros_like(models[upper.depth]), upper, lower)
                updates[lower.depth] = np.where(np.isnan(momentum), own, beta * momentum + (1 - beta) * own)
            if upper.depth in updates:
                handed[key] = handed_down(updates[upper.depth], upper, lower)
        state = self._stepped(state, {depth: models[depth] - update for depth, update in updates.items()})
        state = self._with(state, averaged(self.models(state.model), self._levels, trained.counts))
        return state.keeping(_Handed(handed))
