"""The arithmetic of combining updates, and the server's step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fewfed.common.lazy import LazyMap
from fewfed.common.protocol.fedavg import Training, Update
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.recipe.schema import Merge
from fewfed.common.rules import rule
from fewfed.strategies.core.exchange import Each, Query, Total
from fewfed.strategies.core.state import array

_ADAPTIVITY = 1e-3


def weighted_mean(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """A running sum in the order given, in float64."""
    total = np.zeros(vectors[0].shape)
    for vector, share in zip(vectors, shares, strict=True):
        total += vector * np.float64(share)
    return (total / sum(shares)).astype(vector.dtype)


def median(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """Of each coordinate. A share is the sender's own claim, so a robust rule cannot use it."""
    return np.median(list(vectors), axis=0, overwrite_input=True)


def trimmed_mean(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """Of each coordinate, without the highest and lowest fifth, rounded up as far as leaves a middle."""
    cut = min(math.ceil(len(vectors) / 5), (len(vectors) - 1) // 2)
    return np.sort(list(vectors), axis=0)[cut : len(vectors) - cut].mean(axis=0)


@dataclass(frozen=True)
class Merged:
    """The updates that one query brought."""

    senders: Mapping[str, Envelope]
    model: Parameters = field(default_factory=Parameters)  # what they trained; empty if none had examples
    count: float = 0
    loss: float = 0  # count * the mean loss
    trainers: Sequence[str] = ()  # the senders, less any that are known to have had no examples

    @classmethod
    def of_total(cls, query: Query, total: Total[Update]) -> "Merged":
        assert isinstance(query.request, Training)
        if not total.sums.count:
            return cls(total.senders)
        model = total.sums.trained(query.request, query.model)
        return cls(total.senders, model, total.sums.count, total.sums.loss, list(total.senders))

    @classmethod
    def of_each(cls, query: Query, each: Each, merge: Merge) -> "Merged":
        """Under the recipe's rule, which reads one update at a time."""
        request, combine = query.request, rule("merge", merge.rule)
        assert isinstance(request, Training)
        figures = {name: (own.share, own.count, own.loss) for name, own in each.replies.items() if own.count}
        if not figures:
            return cls(each.senders)
        shares, counts, losses = map(list, zip(*figures.values(), strict=True))
        models = LazyMap(lambda name: each.replies[name].trained(request, query.model), list(figures))
        weights = combine(LazyMap(lambda at: models[at].weights, range(len(models))), shares)
        model = Parameters(weights=np.asarray(weights, models[0].weights.dtype))
        if request.measures(query.model):  # the variance of a mixture includes that of its parts' means
            parts = [own.statistics for own in models]
            model = model.but(statistics=np.array(combine(parts, shares), parts[0].dtype))
            between = [(own[0] - model.statistics[0]) ** 2 for own in parts]
            model.statistics[1] += weighted_mean(between, shares)
        return cls(each.senders, model, sum(counts), sum(losses), list(figures))


@dataclass(frozen=True)
class Momentum:
    """The server optimiser's memory."""

    velocity: np.ndarray = array()
    squares: np.ndarray = array()


def server_step(
    weights: np.ndarray, target: np.ndarray, memory: Momentum, merge: Merge
) -> tuple[np.ndarray, Momentum]:
    """New weights and the optimiser's new memory, treating `weights - target` as a gradient."""
    if (merge.optimiser, merge.rate, merge.momentum) == ("sgd", 1, 0):
        return target, memory
    delta = weights - target
    velocity, squares = (each if each.size else 0 for each in (memory.velocity, memory.squares))
    if merge.optimiser == "sgd":
        memory = Momentum(merge.momentum * velocity + delta)
    elif merge.optimiser == "adam":  # with no bias correction, as in Reddi et al. (ICLR 2021)
        memory = Momentum(0.9 * velocity + 0.1 * delta, 0.99 * squares + 0.01 * delta**2)
    else:
        memory = Momentum(NONE, squares + delta**2)
    step = memory.velocity if memory.velocity.size else delta
    step = step / (np.sqrt(memory.squares) + _ADAPTIVITY) if memory.squares.size else step
    return (weights - merge.rate * step).astype(weights.dtype), memory
