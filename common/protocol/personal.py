"""Personal models, which stay on their devices."""

from typing import Annotated

from fewfed.common.protocol.message import Array, Reply, Request, Rows


class AdaptSums(Reply):
    devices: Annotated[float, Array(least=0, most=1)] = 0  # that held labels out
    held_out: Rows = 0
    before: Rows = 0  # of those, right under the run's model
    after: Rows = 0


class Adapt(Request[AdaptSums]):
    verb, reply = "adapt", AdaptSums
