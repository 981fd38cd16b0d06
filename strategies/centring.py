"""Correct the model before it labels, in closed form from per-class sums.

A prompt favours some classes, and self-training alone only confirms what the model already believes. So each
labelling starts by centring the logits, and by adding each text's nearness to the classes' mean features.
"""

from collections.abc import Sequence

import numpy as np

from fewfed.common.messages import Arrays
from fewfed.common.seeds import generator
from fewfed.strategies.averaging import GOLD_DEVICES
from fewfed.strategies.exchange import Steps, ask, sample
from fewfed.strategies.stage import Stage
from fewfed.strategies.state import State

_PROTOTYPE_WEIGHT = 1.5  # how far they separate the classes, where the prompt's separation is 1
_VARIANCE_FLOOR = 0.1  # of the mean variance


class Opening(Stage):
    """A first model from one forward pass over the gold examples, long before tuning has anything to show."""

    name = "opening"

    def __init__(self, seed: int) -> None:
        super().__init__(1)
        self._seed = seed

    def finished(self, state: State) -> bool:
        return super().finished(state) or not any(holder.gold for holder in state.holders.values())

    def round(self, state: State) -> Steps[State]:
        holders = [name for name, holder in state.holders.items() if holder.gold]
        judges = sample(holders, GOLD_DEVICES, generator(self._seed, self.name))
        return (yield from centred(state, [], judges, hold_out=False)).but(round=1)


def centred(state: State, pools: Sequence[str], judges: Sequence[str], *, hold_out: bool) -> Steps[State]:
    """The gold labels of `judges` say how far to trust the sums of `pools`, or stand in for them."""
    replies = yield from ask(state, "centre", {*pools, *judges}, {"pools": list(pools), "hold_out": hold_out})
    if not replies.keys() & set(pools or judges):
        return state.accepting(replies)
    names = next(iter(replies.values())).arrays
    sums = {name: np.sum([reply.arrays[name] for reply in replies.values()], 0, float) for name in names}
    head = {name: array.astype(np.float32) for name, array in head_of(sums).items()}
    return state.accepting(replies).with_head(head)


def head_of(sums: Arrays) -> Arrays:
    """From the pools' `counts` [classes], `logits` [classes, classes], `features` [classes, width] and
    `squares` [width], by predicted class, and from `gold_counts` and `gold_features` by true class.

    Means are taken within each class first, so a skewed sample of devices hardly moves the result.
    """
    counts, seen = np.maximum(sums["counts"], 1e-9)[:, None], sums["counts"] > 0
    logits, means = sums["logits"] / counts, sums["features"] / counts
    if seen.sum() < 2:
        return {}
    centre = logits[seen].mean(axis=0)
    logits[~seen], means[~seen] = centre, means[seen].mean(axis=0)  # such a class is left to the prompt
    variance = np.maximum(sums["squares"] - (counts * means**2).sum(axis=0), 0) / counts.sum()
    spread = means - means.mean(axis=0)
    weight = spread / (variance + _VARIANCE_FLOOR * variance.mean() + 1e-12)
    separation = max((weight * spread).sum(axis=1).mean(), 1e-12)

    # The share of that separation which the true classes show: near 0 if the clusters are something else.
    gold = max(sums["gold_counts"].sum(), 1)
    gold_spread = sums["gold_features"] - np.outer(
        sums["gold_counts"], sums["gold_features"].sum(axis=0) / gold
    )
    trust = np.clip((weight * gold_spread).sum() / gold / separation, 0, 1)

    weight *= _PROTOTYPE_WEIGHT * trust**2 * max(np.diag(logits - centre).mean(), 0) / separation
    midpoints = (means + means.mean(axis=0)) / 2
    return {"head_weight": weight, "head_bias": -centre - (weight * midpoints).sum(axis=1)}
