"""Correct the model before it labels, in closed form from per-class sums.

A prompt favours some classes, and self-training alone only confirms what the model already believes. So each
labelling starts by centring the logits, and by adding each text's nearness to the classes' mean features.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fewfed.common.protocol.fes import Centre, CentreSums, Sketch
from fewfed.common.protocol.model import NONE
from fewfed.common.seeds import generator
from fewfed.common.stats.prototypes import class_spread, head_of
from fewfed.common.stats.sketch import RANK
from fewfed.strategies.core.averaging import GOLD_DEVICES
from fewfed.strategies.core.exchange import Steps, Total, ask_sum, sample
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State
from fewfed.strategies.fes.deepening import Deepening, Verdict

_CLOSING_FITS = 3  # a closing's head gains from each of these, and then drifts from the true classes
_ROUNDS_OF_POOLS = 4  # a closing reads no more pools than so many rounds would


def centred(
    state: State,
    pools: Sequence[str],
    labelled_clients: Sequence[str],
    *,
    hold_out: bool = False,
    whiten: bool = False,
) -> Steps[State]:
    """The gold labels of `labelled_clients` say how far to trust the sums of `pools`, or stand in for them.

    `whiten` spends a second exchange on discounting the directions in which a class's texts differ most.
    """
    request = Centre(pools=list(pools), hold_out=hold_out)
    total = yield from ask_sum(state, request, {*pools, *labelled_clients})
    return (yield from _headed(state, request, total, whiten))


def _headed(state: State, request: Centre, total: Total[CentreSums], whiten: bool) -> Steps[State]:
    state, heard = state.accepting(total.senders), total.senders.keys() & set(request.pools or total.senders)
    if not heard:
        return state
    sketch = NONE
    if whiten:
        means, variance = class_spread(total.sums)
        sketched = yield from ask_sum(state, Sketch(means=means, scale=variance**0.5, **dict(request)), heard)
        state, sketch = state.accepting(sketched.senders), sketched.sums.sketch if sketched.senders else NONE
    head = head_of(total.sums, sketch)
    return state.with_head({name: each.astype(np.float32) for name, each in head.items()})


class Opening(Stage):
    """A first model from one forward pass over the gold examples, long before tuning has anything to show."""

    name, needs_gold = "opening", True

    def __init__(self, seed: int, deepening: Deepening | None = None) -> None:
        self._seed, self._deepening = seed, deepening

    def round(self, state: State) -> Steps[State]:
        request = Centre(pools=[], hold_out=False)
        total = yield from ask_sum(state, request, _sampled(state, "gold", GOLD_DEVICES, self._seed))
        state = yield from _headed(state, request, total, whiten=True)
        if self._deepening:
            state = yield from self._deepening.where_needed(state, total)
        return state.but(round=1)

    def findings(self, state: State) -> dict[str, Any]:
        return {"deepening": state.recall(Verdict).deepening}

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
    return sample(state.having(held), count, generator(seed, "head", held), state.pods)


def _work(device: Workload, rows: int, fits: int) -> Work:
    sums = 2 * device.width * device.recipe.task.outputs
    return Work(rows, rows, 0, fits * (2 * sums + RANK * device.width), fits * 3 * (device.weights + sums))
