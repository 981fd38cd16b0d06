"""Levels: which device gets which, who leads, and the arithmetic between their flat vectors."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from fewfed.common.boards import FLOWER_BYTES
from fewfed.strategies.core.merge import weighted_mean
from fewfed.strategies.core.state import ClientInfo

Models = dict[int, np.ndarray]  # flat weights, by depth
_LAYER = re.compile(r"(?<![^.])\d+(?=\.)")  # a whole part of a dotted name, so that 1 is not 11


@dataclass(frozen=True)
class Level:
    depth: int
    sizes: Mapping[str, int]  # of its trainable tensors, in the flat vector's order
    memory_bytes: float = 0  # that a device needs for it
    example_flops: float = 0  # of training on one text
    pretrained: bytes = b""  # its untuned weights' `digest`, if a deeper model's pass can give its features

    @cached_property
    def spans(self) -> dict[str, slice]:
        ends = zip(self.sizes.items(), accumulate(self.sizes.values()), strict=True)
        return {name: slice(end - size, end) for (name, size), end in ends}

    def shares(self, name: str) -> bool:
        """The embeddings and every layer but the top one. Heads belong to their level."""
        layer = layer_of(name)
        return name in self.sizes and ("embeddings" in name if layer is None else layer < self.depth - 1)


def digest(weights: np.ndarray) -> bytes:
    return hashlib.sha256(weights.data).digest()


def layer_of(name: str) -> int | None:
    """Counted from 0."""
    return int(found[0]) if (found := _LAYER.search(name)) else None


def averaged(models: Models, levels: Sequence[Level], counts: Mapping[int, float]) -> Models:
    """Each tensor is set to its mean, by `counts`, in those of `levels` that share it."""
    result = models | {level.depth: models[level.depth].copy() for level in levels}
    for name in dict.fromkeys(name for level in levels for name in level.sizes):
        sharers = [level for level in levels if level.shares(name)]
        shares = [counts[level.depth] for level in sharers]
        if len(sharers) > 1 and any(shares):
            mean = weighted_mean([models[level.depth][level.spans[name]] for level in sharers], shares)
            for level in sharers:
                result[level.depth][level.spans[name]] = mean
    return result


def handed_down(update: np.ndarray, upper: Level, lower: Level) -> np.ndarray:
    """InclusiveFL's momentum, laid out as `lower`: for each tensor of its top layer, the mean of `upper`'s
    update to that tensor in the same layer and all above. Elsewhere, and with nothing to hand down, NaN.
    """
    momentum = np.full(sum(lower.sizes.values()), np.nan, update.dtype)
    for name, span in lower.spans.items():
        if layer_of(name) == lower.depth - 1:
            twins = (_LAYER.sub(str(layer), name, 1) for layer in range(lower.depth - 1, upper.depth))
            parts = [update[upper.spans[twin]] for twin in twins if twin in upper.spans]
            momentum[span] = np.mean(parts, axis=0) if parts else np.nan
    return momentum


def deepest_fit(client: ClientInfo, levels: Sequence[Level], example_s: float) -> int:
    """A device that fits none still gets the shallowest."""
    fitting = [
        level.depth
        for level in levels
        if level.memory_bytes + FLOWER_BYTES <= client.memory_bytes
        and level.example_flops <= example_s * client.flops_per_s
    ]
    return max(fitting, default=levels[-1].depth)


def apportioned(total: int, ratios: Sequence[float]) -> list[int]:
    """Whole seats in proportion, by Adams's method, which gives everyone one before anyone gets two."""
    seats = np.zeros(len(ratios), int)
    for _ in range(total):
        seats[np.argmax(np.where(seats == 0, np.inf, np.divide(ratios, np.maximum(seats, 1))))] += 1
    return seats.tolist()


def by_ratios(
    clients: Mapping[str, ClientInfo], placed: Mapping[str, int], depths: Sequence[int], ratios: Sequence[int]
) -> dict[str, int]:
    """Newcomers fill the seats that are free, the strongest deepest. Nobody changes level."""
    places, seats = dict(placed), dict(zip(depths, apportioned(len(clients), ratios), strict=True))
    for depth in placed.values():
        seats[depth] -= 1
    strength = {name: (-each.flops_per_s, -each.memory_bytes, name) for name, each in clients.items()}
    for name in sorted(clients.keys() - placed.keys(), key=strength.__getitem__):
        places[name] = next(depth for depth in depths if seats[depth] > 0)
        seats[places[name]] -= 1
    return places


def ranked(candidates: Iterable[str], clients: Mapping[str, ClientInfo], alive: Iterable[str]) -> list[str]:
    """Those just heard from come first, and then those with the most speed times labels."""
    alive = set(alive)
    merit = {name: max(clients[name].flops_per_s, 1) * clients[name].gold for name in candidates}
    return sorted(merit, key=lambda name: (name not in alive, -merit[name], name))
