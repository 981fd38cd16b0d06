"""The stages of one round that open and close FeS, each with a head in closed form."""

from fewfed.common.seeds import generator
from fewfed.common.stats.sketch import RANK
from fewfed.strategies.core.averaging import GOLD_DEVICES
from fewfed.strategies.core.exchange import Steps, sample
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State
from fewfed.strategies.fes.centring import centred

_CLOSING_FITS = 3  # a closing's head gains from each of these, and then drifts from the true classes
_ROUNDS_OF_POOLS = 4  # a closing reads no more pools than so many rounds would


class Opening(Stage):
    """A first model from one forward pass over the gold examples, long before tuning has anything to show."""

    name, needs_gold = "opening", True

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def round(self, state: State) -> Steps[State]:
        labelled_clients = _sampled(state, "gold", GOLD_DEVICES, self._seed)
        return (yield from centred(state, [], labelled_clients, whiten=True)).but(round=1)

    def estimate(self, device: Workload) -> Work:
        return _work(device, device.gold, 1)


class Closing(Stage):
    """A head that fits the final weights: from the gold examples, then from pools as that head sorts them."""

    name = "closing"

    def __init__(self, seed: int, devices: int, *, brief: bool = False) -> None:
        """A `brief` one asks only as many `devices` as a round does, and for one sketch each."""
        self._seed, self._devices, self._brief = seed, devices, brief

    def round(self, state: State) -> Steps[State]:
        labelled_clients, pools = _sampled(state, "gold", GOLD_DEVICES, self._seed), self._pools(state)
        fits = [[], *[pools] * (2 if self._brief else _CLOSING_FITS)] if pools else [[]]
        for number, sources in enumerate(fits, 1):
            # A head that is not whitened can drift from the true classes, and later fits do not undo that.
            whiten = not self._brief or number == len(fits)
            state = yield from centred(state, sources, labelled_clients, whiten=whiten)
        return state.but(round=1)

    def estimate(self, device: Workload) -> Work:
        return _work(device, device.gold + device.kept, bool(device.gold) + _CLOSING_FITS)

    def _pools(self, state: State) -> list[str]:
        """Devices that have labelled are preferred: they have the frozen layers' output in their caches."""
        labellers = _sampled(state, "pseudo", _ROUNDS_OF_POOLS * self._devices, self._seed)
        if len(labellers) >= self._devices and not self._brief:
            return labellers
        return _sampled(state, "pool", self._devices, self._seed)


def _sampled(state: State, held: str, count: int, seed: int) -> list[str]:
    return sample(state.having(held), count, generator(seed, "head", held))


def _work(device: Workload, rows: int, fits: int) -> Work:
    sums = 2 * device.width * device.recipe.task.outputs
    return Work(rows, rows, 0, fits * (2 * sums + RANK * device.width), fits * 3 * (device.weights + sums))
