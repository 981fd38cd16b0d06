"""Alternate training: devices learn from their pools, then the holders of gold labels correct the result."""

from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fes.centring import centred


class Alternate(Stage):
    """The round of SemiFL and (FL)². The gold labels are usually the server's, but may be anywhere."""

    name = "alternate"
    default_client = ClientInfo(pool=1)

    def __init__(self, most_rounds: int, pools: Averaging, gold_epochs: int, *, centre: bool = False) -> None:
        super().__init__(most_rounds)
        self._pools, self._centre = pools, centre
        self._gold = Averaging(GOLD_DEVICES, gold_epochs, pools.seed, Merge(), "gold", rounds=pools.rounds)

    def round(self, state: State) -> Steps[State]:
        trainers, labelled_clients = (each.trainers(state, self.name) for each in (self._pools, self._gold))
        if self._centre:
            state = yield from centred(state, trainers, labelled_clients)
        state = yield from self._learn_from_pools(state, trainers)
        corrected = self._gold.merged(state, (yield from self._gold.ask(state, labelled_clients)))
        if self._centre and state.round + 1 == self.most_rounds:  # the head should fit the final weights
            corrected = yield from centred(corrected, trainers, labelled_clients)
        return corrected.but(round=state.round + 1).noting(loss=state.notes["loss"])

    def _learn_from_pools(self, state: State, trainers: list[str]) -> Steps[State]:
        return self._pools.merged(state, (yield from self._pools.ask(state, trainers)))
