"""What is wrong with a reply: on its own, or beside the others to the same request."""

import math
from collections.abc import Callable, Mapping
from statistics import median_low
from typing import Any

import numpy as np

from fewfed.common.protocol.payload import Payload
from fewfed.server.clients.layouts import Layout
from fewfed.strategies.core.exchange import Exchange

WRONG_SHAPE, UNREADABLE = "its reply had the wrong shape", "its reply was unreadable"
_MOST_EXAMPLES = 1e9
_FIELDS = {
    **dict.fromkeys(["train", "lead", "rehearse", "foresee"], ("count",)),
    "label": ("pseudo",),
    "score": ("count", "sum", "squares"),
    "adapt": ("held_out", "before", "after"),
}
_WHOLE = ("gold", "pool", "pseudo", "held_out", "before", "after")
_SIGNED = ("loss", "sum")
_LONGEST_SNAPSHOT = 100
_COUNTS = ("count", "labelled", "scored", "counts", "gold_counts")  # arrays that sum to a number of examples
_NOT_NEGATIVE = (*_COUNTS, "squares", "velocities")
_UPDATE_SIZE = 6  # requests' worth, since FedMatch and ODE send more than weights
_SLACK_BYTES, _MOST_SUMS_BYTES = 1e6, 500e6
# An update is absurd if it is so many times the usual one, and also such a share of the weights themselves.
_TIMES_USUAL, _SHARE_OF_WEIGHTS = 10, 0.5
_BEYOND_DOUBT = 1e4  # times the weights, or times the usual size of any other array


def faults(
    exchange: Exchange,
    replies: Mapping[str, Payload],
    layouts: Callable[[Exchange, str], list[Layout]],
) -> dict[str, str]:
    """By name, why each unsound reply is so. `layouts` gives those that a holder's reply may have."""
    found = {
        name: fault
        for name, reply in replies.items()
        if (fault := _own_fault(exchange, name, reply, layouts(exchange, name)))
    }
    by_level: dict[Any, dict[str, Payload]] = {}
    for name in sorted(replies.keys() - found.keys()):
        by_level.setdefault(exchange.fields_for(name).get("level"), {})[name] = replies[name]
    for peers in by_level.values():
        if exchange.verb != "scale":  # sensors' ranges may differ vastly
            found |= _absurd_sums(peers)
        if "weights" in exchange.shapes_for(next(iter(peers))):
            found |= _absurd_updates(exchange, {name: peers[name] for name in peers if name not in found})
    return found


def _is_figure(key: str, value: Any) -> bool:
    if key == "snapshot":
        return value is None or (isinstance(value, str) and len(value) <= _LONGEST_SNAPSHOT)
    return isinstance(value, int if key in _WHOLE else int | float) and abs(value) < 1e100


def _own_fault(exchange: Exchange, name: str, reply: Payload, layouts: list[Layout]) -> str | None:
    fields, arrays, shapes = reply.fields, reply.arrays, exchange.shapes_for(name)
    if "error" in fields:
        return "".join(filter(str.isprintable, str(fields["error"])[:300]))
    sent_bytes = sum(array.nbytes for array in exchange.arrays_for(name).values())
    if reply.size_bytes > (
        _UPDATE_SIZE * sent_bytes + _SLACK_BYTES if "weights" in shapes else _MOST_SUMS_BYTES
    ):
        return "its reply was too large"
    if {key: array.shape for key, array in arrays.items()} not in layouts:
        return WRONG_SHAPE
    if any(array.dtype not in (np.float32, np.float64) for array in arrays.values()):
        return WRONG_SHAPE
    if not reply.finite:
        return "its reply was not finite; if all are so, lower update.rate"
    complete = fields.keys() >= {"gold", "pool", "snapshot", *_FIELDS.get(exchange.verb, ())}
    if not (complete and all(_is_figure(*each) for each in fields.items())):
        return UNREADABLE
    if not 0 <= fields.get("status", 0) <= 1 + 1e-6:
        return "its learning status was impossible"
    return None if _counts_are_possible(exchange, reply) else "its counts were impossible"


def _counts_are_possible(exchange: Exchange, reply: Payload) -> bool:
    fields, arrays, rows = reply.fields, reply.arrays, _rows(reply)
    # A stream's count is of arrivals, which are not stored.
    most = (
        _MOST_EXAMPLES
        if exchange.verb == "rehearse"
        else rows * max(1, exchange.request.fields.get("gold_weight", 1))
    )
    if rows > _MOST_EXAMPLES or any(fields[key] < 0 for key in fields.keys() - {"snapshot", *_SIGNED}):
        return False
    if fields.get("count", 0) > most + 1 or max(fields.get("pseudo", 0), fields.get("held_out", 0)) > rows:
        return False
    # An array `count` comes alone from a device with no examples, and from no other.
    if "count" in arrays and (arrays["count"][0] % 1 or bool(arrays["count"][0]) != (len(arrays) > 1)):
        return False
    if exchange.verb == "scale" and (arrays["sums"][::2] < 0).any():
        return False
    return all((arrays[key] >= 0).all() for key in _NOT_NEGATIVE if key in arrays) and all(
        arrays[key].sum() <= 1.01 * rows + 1 for key in _COUNTS if key in arrays
    )


def _absurd_sums(peers: Mapping[str, Payload]) -> dict[str, str]:
    found, norms = {}, dict[str, dict[str, float]]()
    for name, reply in peers.items():
        # A gradient can be next to nothing on most devices, and so can a label's log likelihood.
        for key in reply.arrays.keys() - {"weights", "gradient", "log_likelihood"}:
            norms.setdefault(key, {})[name] = _norm(reply.arrays[key])
    for senders in norms.values():
        sizes = [size for size in senders.values() if size]
        most = _BEYOND_DOUBT * max(1, median_low(sizes)) if len(sizes) > 2 else math.inf
        usual_rows = max(1, median_low(_rows(peers[name]) for name in senders))
        for name, size in senders.items():
            if size > most * max(1, _rows(peers[name]) / usual_rows):
                found[name] = "its sums were absurdly large"
    return found


def _absurd_updates(exchange: Exchange, peers: Mapping[str, Payload]) -> dict[str, str]:
    """A device with more examples takes more steps, and may move further, but only so far on its own word."""
    trained = {name: reply for name, reply in peers.items() if reply.fields["count"]}
    if not trained:
        return {}
    sent = exchange.arrays_for(next(iter(trained)))[exchange.trains or "weights"]
    moves = {name: _norm(reply.arrays["weights"].astype(float) - sent) for name, reply in trained.items()}
    usual, usual_count = (
        median_low(moves.values()),
        median_low(each.fields["count"] for each in trained.values()),
    )
    size, found = _norm(sent), {}
    for name, move in moves.items():
        allowed = (
            _TIMES_USUAL * usual * min(_TIMES_USUAL, max(1, trained[name].fields["count"] / usual_count))
        )
        if move > min(max(allowed, _SHARE_OF_WEIGHTS * size), _BEYOND_DOUBT * (size + 1)):
            found[name] = "its update was absurdly large; if all are so, lower update.rate"
    return found


def _rows(reply: Payload) -> float:
    return reply.fields["gold"] + reply.fields["pool"]


def _norm(array: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array.astype(float, copy=False).ravel()))
