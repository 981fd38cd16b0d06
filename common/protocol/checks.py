"""What is wrong with one reply. The server asks this of a clear one, and a device of one that it masks."""

import math

import numpy as np
from pydantic import ValidationError

from fewfed.common.protocol.fedavg import Training
from fewfed.common.protocol.fixed_point import FixedPoint
from fewfed.common.protocol.message import Envelope, Layout, Reply, Request, envelope_of, zeros_of
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload

WRONG_SHAPE, UNREADABLE = "its reply had the wrong shape", "its reply was unreadable"
IMPOSSIBLE = "its counts were impossible"
ABSURD_UPDATE = "its update was absurdly large; if all are so, lower update.rate"
BEYOND_DOUBT = 1e4  # times the weights, or times the usual size of any other array
_MOST_EXAMPLES = 1e9
_SLACK_BYTES = 1e6


def own_fault(
    request: Request, model: Parameters, layout: Layout, payload: Payload, fixed: FixedPoint | None
) -> str | None:
    """`fixed` is given where the reply is to be summed."""
    if fault := envelope_fault(payload, sum(map(math.prod, layout.values()))) or _malformed(layout, payload):
        return fault
    reply, rows = request.reply.from_arrays(payload.arrays, layout), rows_of(envelope_of(payload))
    if not (within_bounds(reply, rows) and request.possible(reply, rows)):
        return IMPOSSIBLE
    if isinstance(request, Training) and move_of(reply) > BEYOND_DOUBT * (norm(request.start(model)) + 1):
        return ABSURD_UPDATE
    if fixed and not fixed.fits(payload.arrays):
        return "its numbers were too large to be summed; scale the inputs, or lower update.rate"
    return None


def envelope_fault(payload: Payload, numbers: int) -> str | None:
    """Of what is visible even in a masked reply, which should hold so many `numbers`."""
    if payload.error:
        return payload.error
    if payload.size_bytes > 8 * numbers + _SLACK_BYTES:
        return "its reply was too large"
    try:
        said = envelope_of(payload)
    except ValidationError:
        return UNREADABLE
    if said.gold is None or said.pool is None:
        return UNREADABLE
    if (said.status or 0) > 1 + 1e-6:
        return "its learning status was impossible"
    return IMPOSSIBLE if not (said.pseudo or 0) <= rows_of(said) <= _MOST_EXAMPLES else None


def within_bounds(reply: Reply, rows: int, summands: int = 1) -> bool:
    """Those that its arrays declare, for the sum of so many devices with so many rows in all."""
    for name, array in reply.arrays().items():
        declared = reply.declared()[name]
        if float(array.min()) < summands * declared.least or float(array.max()) > summands * declared.most:
            return False
        if declared.counts_rows and array.sum() > 1.01 * rows + summands:
            return False
    return True


def rows_of(said: Envelope) -> int:
    return (said.gold or 0) + (said.pool or 0)


def move_of(reply: Reply) -> float:
    """How far an update takes the weights."""
    share = getattr(reply, "share", 0)
    return norm(reply.arrays()["delta"]) / share if share and "delta" in reply.arrays() else 0


def norm(array: np.ndarray) -> float:
    with np.errstate(over="ignore"):
        return float(np.linalg.norm(array.astype(float, copy=False).ravel()))


def _malformed(layout: Layout, payload: Payload) -> str | None:
    try:
        zeros = zeros_of(payload)
    except ValidationError:
        return UNREADABLE
    if sorted([*payload.arrays, *zeros]) != sorted(layout):
        return WRONG_SHAPE
    for name, array in payload.arrays.items():
        if array.shape != layout[name] or array.dtype not in (np.float32, np.float64):
            return WRONG_SHAPE
        if not np.isfinite(array).all():
            return "its reply was not finite; if all are so, lower update.rate"
    return None
