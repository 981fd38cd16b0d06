"""What is wrong with a reply: beside its declaration, or beside the others to the same request."""

import math
from collections.abc import Mapping
from statistics import median_low

import numpy as np
from pydantic import ValidationError

from fewfed.common.protocol.fedavg import Training
from fewfed.common.protocol.message import Layout, Reply, envelope_of, zeros_of
from fewfed.common.protocol.payload import Payload
from fewfed.strategies.core.exchange import Query

WRONG_SHAPE, UNREADABLE = "its reply had the wrong shape", "its reply was unreadable"
IMPOSSIBLE = "its counts were impossible"
_MOST_EXAMPLES = 1e9
_SLACK_BYTES = 1e6
# An update is absurd if it is so many times the usual one, and also such a share of the weights themselves.
_TIMES_USUAL, _SHARE_OF_WEIGHTS = 10, 0.5
_BEYOND_DOUBT = 1e4  # times the weights, or times the usual size of any other array


def faults(query: Query, layout: Layout, replies: Mapping[str, Payload]) -> dict[str, str]:
    """By name, why each unsound reply is so."""
    request = query.request
    found: dict[str, str] = {}
    for name, reply in replies.items():
        if fault := malformed(request.reply, layout, reply) or _impossible(query, layout, reply):
            found[name] = fault
    found |= _absurd_sums(request.reply, {name: replies[name] for name in replies if name not in found})
    if isinstance(request, Training):
        peers = {name: replies[name] for name in replies if name not in found}
        found |= _absurd_updates(request, request.start(query.model), layout, peers)
    return found


def malformed(kind: type[Reply], layout: Layout, reply: Payload) -> str | None:
    """Why it cannot be read as such a reply."""
    if reply.error:
        return reply.error
    if reply.size_bytes > 8 * sum(map(math.prod, layout.values())) + _SLACK_BYTES:
        return "its reply was too large"
    try:
        envelope_of(reply)
        zeros = zeros_of(reply)
    except ValidationError:
        return UNREADABLE
    if sorted([*reply.arrays, *zeros]) != sorted(layout):
        return WRONG_SHAPE
    for name, array in reply.arrays.items():
        if array.shape != layout[name] or array.dtype not in (np.float32, np.float64):
            return WRONG_SHAPE
        if not np.isfinite(array).all():
            return "its reply was not finite; if all are so, lower update.rate"
        declared = kind.declared()[name]
        if float(array.min(initial=0)) < declared.least or float(array.max(initial=0)) > declared.most:
            return IMPOSSIBLE
    return None


def _impossible(query: Query, layout: Layout, payload: Payload) -> str | None:
    said, rows = envelope_of(payload), _rows(payload)
    if said.gold is None or said.pool is None:
        return UNREADABLE
    if (said.status or 0) > 1 + 1e-6:
        return "its learning status was impossible"
    if rows > _MOST_EXAMPLES or (said.pseudo or 0) > rows:
        return IMPOSSIBLE
    reply = query.request.reply.from_arrays(payload.arrays, layout)
    counts = [np.sum(getattr(reply, name)) for name, array in reply.declared().items() if array.counts_rows]
    possible = max(counts, default=0) <= 1.01 * rows + 1 and query.request.possible(reply, rows)
    return None if possible else IMPOSSIBLE


def _absurd_sums(kind: type[Reply], peers: Mapping[str, Payload]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key in (key for key, array in kind.declared().items() if array.compared):
        sizes = {name: _norm(reply.arrays[key]) for name, reply in peers.items() if key in reply.arrays}
        if len(sizes) > 2:
            most = _BEYOND_DOUBT * max(1, median_low(sizes.values()))
            usual_rows = max(1, median_low(_rows(peers[name]) for name in sizes))
            for name, size in sizes.items():
                if size > most * max(1, _rows(peers[name]) / usual_rows):
                    found[name] = "its sums were absurdly large"
    return found


def _absurd_updates(
    request: Training, sent: np.ndarray, layout: Layout, peers: Mapping[str, Payload]
) -> dict[str, str]:
    """A device with more examples takes more steps, and may move further, but only so far on its own word."""
    moves, counts = {}, {}
    for name, payload in peers.items():
        if (update := request.reply.from_arrays(payload.arrays, layout)).count:
            moves[name], counts[name] = _norm(update.delta) / update.share, update.count
    if not moves:
        return {}
    usual, usual_count, size, found = median_low(moves.values()), median_low(counts.values()), _norm(sent), {}
    for name, move in moves.items():
        allowed = _TIMES_USUAL * usual * min(_TIMES_USUAL, max(1, counts[name] / usual_count))
        if move > min(max(allowed, _SHARE_OF_WEIGHTS * size), _BEYOND_DOUBT * (size + 1)):
            found[name] = "its update was absurdly large; if all are so, lower update.rate"
    return found


def _rows(reply: Payload) -> int:
    said = envelope_of(reply)
    return (said.gold or 0) + (said.pool or 0)


def _norm(array: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array.astype(float, copy=False).ravel()))
