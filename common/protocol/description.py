"""What a device says of itself, checked."""

from functools import cache
from importlib.metadata import version
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from fewfed.common.protocol.consent import Consent, Key
from fewfed.common.protocol.payload import PROTOCOL, Payload
from fewfed.common.recipe.schema import Amount, BoardName, Positive, Whole

Line = Annotated[str, Field(max_length=500, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


@cache
def _own_version() -> str:
    """Reading it takes a millisecond, and a fleet's status asks for each device."""
    return version("fewfed")


class Description(BaseModel, frozen=True):
    name: Line
    version: Line
    protocol: Whole = 1
    board: BoardName
    gold: Whole = 0
    pool: Whole = 0
    memory_bytes: Amount = 0
    flops_per_s: Positive | None = None
    light: bool = False  # it has no torch, so it cannot train by gradients
    key: Key | None = None  # for masks
    consent: Consent = Consent()
    # Of a real device.
    identity: Line | None = None
    celsius: float | None = None
    throttling: list[Line] | None = None
    resting: Line | None = None  # why it sits out
    epsilon_spent: Amount | None = None  # over all runs
    served: Line | None = None  # the id of its model
    correction: Line | None = None  # a token that changes when one of its labels does
    fault: Line | None = None  # of its data file, its stored files or its served model
    faults: Annotated[list[Line], Field(max_length=20)] = []  # the others that `doctor` would find
    # Of one that was told of a run.
    misfit: Line | None = None
    unknown: Whole = 0  # labels of classes that the run lacks
    unreadable: Annotated[float, Field(ge=0, le=1)] = 0  # the share of its text that the model cannot read
    unread: Line = ""  # a column that seems to hold labels, where the run's is missing

    @property
    def other_version(self) -> str | None:
        """Why it can be sent neither work nor a model, and the remedy. It follows the device's name."""
        if (self.version, self.protocol) == (_own_version(), PROTOCOL):
            return None
        return (
            f"runs fewfed {self.version} (protocol {self.protocol}) and the server {_own_version()} "
            f"(protocol {PROTOCOL}). Install the same version on both: `fewfed fleet add` writes it a new kit"
        )

    @classmethod
    def of(cls, reply: Payload) -> "Description | None":
        try:
            return cls.model_validate(reply.fields)
        except ValidationError:
            return None
