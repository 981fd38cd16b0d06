"""Which level each device gets, and who leads."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fewfed.common.boards import FLOWER_BYTES
from fewfed.strategies.core.state import ClientInfo
from fewfed.strategies.life.layers import Level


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
