"""The two messages by which serving statistics leave a device."""

from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from fewfed.common.protocol.message import Array, Layout, Reply, Request
from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.payload import Payload
from fewfed.common.stats.serving import Source, Sums

FEWEST_ROWS = 10  # that a device adds to a total. With fewer, it keeps them for the next.
Ticket = Annotated[str, Field(pattern="^[0-9a-f]{16}$")]


class AskReady(Request[Reply]):
    """Answered with a `Readiness`."""

    verb = "ready"

    served: str  # a model's id
    fleet: dict[Source, Sums]  # its latest masked totals, with which an owner can compare a device


class Readiness(BaseModel, frozen=True):
    # For each source of which it has enough rows in closed periods, a random ticket that is good once.
    tickets: dict[Source, Ticket]

    @classmethod
    def of(cls, reply: Payload) -> "Readiness":
        try:
            return cls.model_validate(reply.fields)
        except ValidationError:
            return cls(tickets={})


class ServingSums(Reply):
    vector: Annotated[np.ndarray, Array("size", dtype=np.float64, compared=False)] = NONE  # of `Sums`


class SumServed(Request[ServingSums]):
    """The sums that a device has never sent before.

    Masks depend on the tickets, so no later reply can be given the masks of an earlier one.
    """

    verb, reply = "statistics", ServingSums

    served: str
    source: Source
    classes: Annotated[int, Field(ge=0, le=100_000)]
    tickets: list[Ticket]  # of all that are asked

    @property
    def fixed_layout(self) -> Layout:
        return ServingSums.layout({"size": Sums.size(self.classes)})
