"""Correct the model before it labels, in closed form from per-class sums.

A prompt favours some classes, and self-training alone only confirms what the model already believes. So each
labelling starts by centring the logits, and by adding each text's nearness to the classes' mean features.
"""

from collections.abc import Sequence

import numpy as np

from fewfed.common.messages import Arrays
from fewfed.strategies.exchange import Steps, ask
from fewfed.strategies.state import State

_PROTOTYPE_WEIGHT = 1.5  # how far they separate the classes, where the prompt's separation is 1
_VARIANCE_FLOOR = 0.1  # of the mean variance


def centred(state: State, pools: Sequence[str], judges: Sequence[str], *, hold_out: bool) -> Steps[State]:
    """`pools` supply the sums. The gold labels of `judges` say how far to trust the prototypes."""
    replies = yield from ask(state, "centre", {*pools, *judges}, {"pools": list(pools), "hold_out": hold_out})
    if not replies.keys() & set(pools):
        return state.accepting(replies)
    names = next(iter(replies.values())).arrays
    sums = {name: np.sum([reply.arrays[name] for reply in replies.values()], 0, float) for name in names}
    head = {name: array.astype(np.float32) for name, array in head_of(sums).items()}
    return state.accepting(replies).but(model={"weights": state.model["weights"], **head})


def head_of(sums: Arrays) -> Arrays:
    """From the pools' `counts` [classes], `logits` [classes, classes], `features` [classes, width] and
    `squares` [width], by predicted class, and from `gold_counts` and `gold_features` by true class.

    Means are taken within each class first, so a skewed sample of devices hardly moves the result.
    """
    counts = np.maximum(sums["counts"], 1e-9)[:, None]
    logits, means = sums["logits"] / counts, sums["features"] / counts
    centre = logits.mean(axis=0)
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
