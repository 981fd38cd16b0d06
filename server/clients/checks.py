"""What is wrong with a device's clear reply, or with a pod's total, beside the others to the same request."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low

from fewfed.common.protocol.checks import ABSURD_UPDATE, BEYOND_DOUBT, move_of, norm
from fewfed.common.protocol.message import Reply

# An update is absurd if it is so many times the usual one, and also such a share of the weights themselves.
_TIMES_USUAL, _SHARE_OF_WEIGHTS = 10, 0.5


@dataclass(frozen=True)
class Magnitudes:
    """All that a comparison needs of a reply."""

    rows: int
    arrays: dict[str, float]  # the lengths of those that are compared, unless they are zeros
    per_row: float  # the largest of their root mean squares, over the rows
    count: float
    move: float  # of an update

    @classmethod
    def of(cls, reply: Reply, rows: int) -> "Magnitudes":
        arrays = {key: each for key, each in reply.arrays().items() if reply.declared()[key].compared}
        lengths = {key: length for key, each in arrays.items() if (length := norm(each))}
        largest = max((lengths[key] / math.sqrt(arrays[key].size) for key in lengths), default=0)
        return cls(rows, lengths, largest / max(1, rows), getattr(reply, "count", 0), move_of(reply))

    def suspect(self, weights_length: float, last_move: float | None) -> bool:
        """Of a total, which has no peers: whether it is worth opening, to compare its pods."""
        usual = weights_length + 1 if last_move is None else last_move
        far = self.move > max(_TIMES_USUAL * usual, _SHARE_OF_WEIGHTS * weights_length)
        return far or self.per_row > BEYOND_DOUBT


def outliers(peers: Mapping[str, Magnitudes], weights_length: float) -> dict[str, str]:
    """By name, why each is absurd."""
    found = _absurd_sums(peers)
    trained = {name: each for name, each in peers.items() if each.count and name not in found}
    return found | (_absurd_updates(trained, weights_length) if trained else {})


def _absurd_sums(peers: Mapping[str, Magnitudes]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in {key for each in peers.values() for key in each.arrays}:
        sizes = {name: each.arrays[key] for name, each in peers.items() if key in each.arrays}
        if len(sizes) > 2:
            most = BEYOND_DOUBT * max(1, median_low(sizes.values()))
            usual_rows = max(1, median_low(peers[name].rows for name in sizes))
            for name, size in sizes.items():
                if size > most * max(1, peers[name].rows / usual_rows):
                    found[name] = "its sums were absurdly large"
    return found


def _absurd_updates(peers: Mapping[str, Magnitudes], weights_length: float) -> dict[str, str]:
    """One with more examples takes more steps, and may move further, but only so far on its own word."""
    usual = median_low(each.move for each in peers.values())
    usual_count, found = median_low(each.count for each in peers.values()), {}
    for name, each in peers.items():
        allowed = _TIMES_USUAL * usual * min(_TIMES_USUAL, max(1, each.count / usual_count))
        if each.move > max(allowed, _SHARE_OF_WEIGHTS * weights_length):
            found[name] = ABSURD_UPDATE
    return found
