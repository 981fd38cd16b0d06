"""Correct the model before it labels, in closed form from per-class sums.

A prompt favours some classes, and self-training alone only confirms what the model already believes. So each
labelling starts by centring the logits, and by adding each text's nearness to the classes' mean features.
"""

from collections.abc import Sequence

import numpy as np

from fewfed.common.protocol.fes import Centre, CentreSums, Sketch
from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.payload import Arrays
from fewfed.common.seeds import generator
from fewfed.common.stats.sketch import RANK, whitened
from fewfed.strategies.core.averaging import GOLD_DEVICES
from fewfed.strategies.core.exchange import Steps, ask_sum, sample
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State

_PROTOTYPE_WEIGHT = 1.5  # how far they separate the classes, where the prompt's separation is 1
_WHITENED_WEIGHT = 3.0
_RIDGE = 10.0  # directions with less variance than this, in features' worth, are hardly discounted
_VARIANCE_FLOOR = 0.1  # of the mean variance
_LEAST_COUNT = 1e-4  # of a class, below which its summed features are mostly rounding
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
    state, heard = state.accepting(total.senders), total.senders.keys() & set(pools or labelled_clients)
    if not heard:
        return state
    sketch = NONE
    if whiten:
        means, variance = _class_spread(total.sums)
        sketched = yield from ask_sum(state, Sketch(means=means, scale=variance**0.5, **dict(request)), heard)
        state, sketch = state.accepting(sketched.senders), sketched.sums.sketch if sketched.senders else NONE
    head = head_of(total.sums, sketch)
    return state.with_head({name: each.astype(np.float32) for name, each in head.items()})


def head_of(sums: CentreSums, sketch: np.ndarray = NONE) -> Arrays:
    """The `sketch` is of the standardised scatter within classes.

    Means are taken within each class first, so a skewed sample of devices hardly moves the result.
    """
    logits, seen = sums.logits / np.maximum(sums.counts, 1e-9)[:, None], sums.counts > _LEAST_COUNT
    means, variance = _class_spread(sums)
    if seen.sum() < 2:
        return {}
    centre = logits[seen].mean(axis=0)
    logits[~seen], means[~seen] = centre, means[seen].mean(axis=0)  # such a class is left to the prompt
    spread = means - means.mean(axis=0)
    weight, reach = spread / variance, _PROTOTYPE_WEIGHT
    if sketch.size:
        scale, sketch = variance**0.5, sketch / sums.counts.sum()
        weight, reach = whitened(spread / scale, sketch, _RIDGE) / scale, _WHITENED_WEIGHT
    separation = max((weight * spread).sum(axis=1).mean(), 1e-12)

    # The share of that separation which the true classes show: near 0 if the clusters are something else.
    gold = max(sums.gold_counts.sum(), 1)
    gold_spread = sums.gold_features - np.outer(sums.gold_counts, sums.gold_features.sum(axis=0) / gold)
    trust = np.clip((weight * gold_spread).sum() / gold / separation, 0, 1)

    weight *= reach * trust**2 * max(np.diag(logits - centre).mean(), 0) / separation
    midpoints = (means + means.mean(axis=0)) / 2
    return {"head_weight": weight, "head_bias": -centre - (weight * midpoints).sum(axis=1)}


def _class_spread(sums: CentreSums) -> tuple[np.ndarray, np.ndarray]:
    """Each class's mean features, and each feature's variance about them."""
    counts = np.maximum(sums.counts, 1e-9)[:, None]
    means = sums.features / counts
    variance = np.maximum(sums.squares - (counts * means**2).sum(axis=0), 0) / counts.sum()
    return means, variance + _VARIANCE_FLOOR * variance.mean() + 1e-12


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
    return sample(state.having(held), count, generator(seed, "head", held), state.pods)


def _work(device: Workload, rows: int, fits: int) -> Work:
    sums = 2 * device.width * device.recipe.task.outputs
    return Work(rows, rows, 0, fits * (2 * sums + RANK * device.width), fits * 3 * (device.weights + sums))
