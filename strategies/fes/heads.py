"""The stages of one round that open and close FeS, each with a head in closed form."""

from fewfed.common.seeds import generator
from fewfed.strategies.averaging import GOLD_DEVICES
from fewfed.strategies.exchange import Steps, sample
from fewfed.strategies.fes.centring import centred
from fewfed.strategies.stage import Stage
from fewfed.strategies.state import State


class Opening(Stage):
    """A first model from one forward pass over the gold examples, long before tuning has anything to show."""

    name = "opening"

    def __init__(self, seed: int) -> None:
        super().__init__(1)
        self._seed = seed

    def finished(self, state: State) -> bool:
        return super().finished(state) or not any(holder.gold for holder in state.holders.values())

    def round(self, state: State) -> Steps[State]:
        judges = _sampled(state, "gold", GOLD_DEVICES, self._seed)
        return (yield from centred(state, [], judges, whiten=True)).but(round=1)


class Closing(Stage):
    """A head that fits the final weights: from the gold examples, then from pools as that head sorts them."""

    name = "closing"

    def __init__(self, seed: int, devices: int) -> None:
        super().__init__(1)
        self._seed, self._devices = seed, devices

    def round(self, state: State) -> Steps[State]:
        judges = _sampled(state, "gold", GOLD_DEVICES, self._seed)
        pools = _sampled(state, "pool", self._devices, self._seed)
        for sources in ([], pools) if pools else ():
            state = yield from centred(state, sources, judges)
        return (yield from centred(state, pools, judges, whiten=True)).but(round=1)


def _sampled(state: State, held: str, count: int, seed: int) -> list[str]:
    holders = [name for name, holder in state.holders.items() if getattr(holder, held)]
    return sample(holders, count, generator(seed, "head", held))
