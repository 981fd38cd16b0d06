"""Alternate training: devices learn from their pools, then those with gold labels correct the result."""

from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State
from fewfed.strategies.fes.centring import centred

_PASSING = 0.5  # of a pool, that is expected to pass a threshold


class Alternate(Stage):
    """The round of SemiFL and (FL)². The gold labels are usually the server's, but may be anywhere."""

    name = "alternate"

    def __init__(self, most_rounds: int, pools: Averaging, gold_epochs: int, *, centre: bool = False) -> None:
        self.most_rounds, self._pools, self._centre = most_rounds, pools, centre
        self._gold = Averaging(GOLD_DEVICES, gold_epochs, pools.seed, Merge(), "gold", rounds=pools.rounds)

    def round(self, state: State) -> Steps[State]:
        trainers, labelled_clients = (each.trainers(state, self.name) for each in (self._pools, self._gold))
        if self._centre:
            state = yield from centred(state, trainers, labelled_clients)
        state = yield from self._learn_from_pools(state, trainers)
        corrected = yield from self._gold.train(state, labelled_clients)
        if self._centre and state.round + 1 == self.most_rounds:  # the head should fit the final weights
            corrected = yield from centred(corrected, trainers, labelled_clients)
        return corrected.but(round=state.round + 1).reporting(loss=state.figures.loss)

    def estimate(self, device: Workload) -> Work:
        turns, gold = device.turns(self.most_rounds, self._pools.devices), device.gold
        trained = turns * device.kept * _PASSING * self._pools.epochs * device.passes
        trained += self.most_rounds * gold * self._gold.epochs
        sent = (turns + self.most_rounds * bool(gold)) * device.weights
        return Work(gold + device.pool, turns * device.kept, trained, sent, sent)

    def _learn_from_pools(self, state: State, trainers: list[str]) -> Steps[State]:
        return (yield from self._pools.train(state, trainers))
