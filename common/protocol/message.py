"""How a request and its reply are declared. Encoding, checking, adding and dispatch follow from that.

A request `MeanLength` in this package's module `census` is answered by the function `mean_length` in
`fewfed.client.handlers.census`, which is imported when it is first needed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from fewfed.common import protocol
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.recipe.schema import Amount, Whole

_ZEROS, _NAMES = "zeros", TypeAdapter(list[str])
Shape = tuple[int, ...]
Sizes = dict[str, int | Shape]  # what each name of an axis, or of several, stands for
Layout = dict[str, Shape]  # each of a reply's arrays


class Array:
    """Annotates a field of a reply with its axes, and with what a sound one obeys. No axes: a number."""

    def __init__(
        self,
        *axes: str | int,
        dtype: type = np.float32,
        least: float = -1e100,
        most: float = 1e100,
        counts_rows: bool = False,
        compared: bool = True,
        bits: int = 24,
    ) -> None:
        """`counts_rows`: it sums to at most the device's rows. `compared`: its size is like others'.

        `bits` follow the binary point when it is summed, unless it is small enough to be sent more finely.
        """
        self.bits = bits
        self.axes, self.dtype, self.compared = axes, dtype if axes else np.float64, compared and bool(axes)
        self.least, self.most, self.counts_rows = 0 if counts_rows else least, most, counts_rows


Number = Annotated[float, Array()]
NotNegative = Annotated[float, Array(least=0)]
Rows = Annotated[float, Array(counts_rows=True)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class RunEnvelope(Record):
    """What comes with every request of a run."""

    setup: dict[str, Any]  # a `ClientConfig`
    ref: ModelRef | None = None  # the model that the parameters belong to; by default, the run's
    turn: Any  # seeds the device
    snapshot: str | None = None  # to start from
    keep: list[str]  # the snapshots that the server may yet name
    deadline_s: float = float("inf")
    stage: str | None = None  # under masks, with the run's id; rows that arrive during it wait for the next


class Envelope(Record):
    """What the server sees of each device, even where it sees only the sum of their replies."""

    model_config = ConfigDict(extra="forbid", strict=True)

    gold: Whole | None = None
    pool: Whole | None = None
    snapshot: Annotated[str, Field(max_length=100)] | None = None
    pseudo: Whole | None = None  # after a labelling
    status: Amount | None = None  # (FL)²'s learning status, sent only beside an update in clear
    work_done: Amount | None = None  # the share that there was time for, if not all
    rho: Amount | None = None  # the privacy that it has spent in this run
    unknown: Whole | None = None  # labels of classes that the model lacks


class Reply(Record):
    """Beside its envelope it has only `Array` fields. One that is left at its default counts as zeros."""

    envelope: Envelope = Envelope()

    @classmethod
    @cache
    def declared(cls) -> dict[str, Array]:
        fields = cls.model_fields.items()
        return {name: each for name, field in fields for each in field.metadata if isinstance(each, Array)}

    @classmethod
    def layout(cls, sizes: Sizes) -> Layout:
        def shape(axis: str | int) -> Shape:
            size = sizes[axis] if isinstance(axis, str) else axis
            return size if isinstance(size, tuple) else (size,)

        return {name: sum(map(shape, array.axes), ()) for name, array in cls.declared().items()}

    def arrays(self) -> Arrays:
        return {name: array for name in self.declared() if (array := np.asarray(getattr(self, name))).size}

    def payload(self) -> Payload:
        """Arrays of zeros are only named, so that they cost nothing and a lost one is still noticed."""
        declared = self.declared()
        nonzero = {name: each for name, each in self.arrays().items() if each.any()}
        arrays: Arrays = {
            name: each.astype(declared[name].dtype, copy=False) for name, each in nonzero.items()
        }
        zeros = [name for name in declared if name not in arrays]
        return Payload(self.envelope.model_dump(exclude_none=True) | {_ZEROS: zeros}, arrays)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], layout: Layout) -> Self:
        declared, missing = cls.declared(), layout.keys() - arrays
        zeros: Arrays = {name: np.zeros(layout[name], declared[name].dtype) for name in missing}
        values = {name: each if each.ndim else each.item() for name, each in {**arrays, **zeros}.items()}
        return cls.model_validate(values)

    @classmethod
    def total(cls, parts: Iterable[Mapping[str, np.ndarray]], layout: Layout) -> Self:
        """A running sum in float64, in the order given."""
        total = {name: np.zeros(shape) for name, shape in layout.items()}
        for part in parts:
            for name, array in part.items():
                total[name] += array
        return cls.from_arrays(total, layout)

    @classmethod
    def added(cls, replies: Iterable[Self]) -> Self:
        """Their `total`, for replies that are already checked."""
        parts = [reply.arrays() for reply in replies]
        return cls.total(parts, {name: each.shape for own in parts for name, each in own.items()})


def envelope_of(reply: Payload) -> Envelope:
    return Envelope.model_validate({key: value for key, value in reply.fields.items() if key != _ZEROS})


def zeros_of(reply: Payload) -> list[str]:
    return _NAMES.validate_python(reply.fields.get(_ZEROS))


@dataclass(frozen=True)
class Scope:
    """What the server and a device both know of a request, beside its own fields."""

    setup: ClientConfig
    width: int  # of the model's features
    model: Parameters


R = TypeVar("R", bound=Reply)


class Request(Record, Generic[R]):
    """Its fields are JSON values and arrays. The parameters of a model travel with it."""

    verb: ClassVar[str]  # its name on the wire, and its phase in rounds.jsonl unless `phase` gives another
    phase: ClassVar[str] = ""
    reply: ClassVar[type[Reply]] = Reply

    def sizes(self, scope: Scope) -> Sizes:
        """Of the reply's axes."""
        return {"classes": len(scope.setup.task.classes), "width": scope.width}

    def layout(self, scope: Scope) -> Layout:
        """It follows from the run and the request, never from other replies."""
        return self.reply.layout(self.sizes(scope))

    def possible(self, reply: R, rows: int) -> bool:
        """Whether a device with so many rows could give this reply, beyond what each `Array` says."""
        return True

    def arrays(self) -> Arrays:
        return {name: each for name, each in self if isinstance(each, np.ndarray) and each.size}

    def settings(self) -> dict[str, Any]:
        own = {name for name, each in self if not (each is None or isinstance(each, np.ndarray))}
        return self.model_dump(include=own) | {"verb": self.verb}

    def payload(self, model: Arrays | None = None, envelope: RunEnvelope | None = None) -> Payload:
        around = envelope.model_dump() if envelope else {}
        return Payload(self.settings() | around, {**(model or {}), **self.arrays()})


def read_request(payload: Payload) -> tuple[Request, Parameters]:
    kind, model = _requests()[payload.fields["verb"]], Parameters(payload.arrays)
    own = {key: model.pop(key) for key in kind.model_fields if key in model and key not in payload.fields}
    return kind.model_validate(payload.fields | own), model


@cache
def _requests() -> dict[str, type[Request]]:
    """By verb. Only this package's own modules are searched, so no message can name other code."""
    modules = [import_module(f"{protocol.__name__}.{each.name}") for each in iter_modules(protocol.__path__)]
    kinds = [each for module in modules for each in vars(module).values() if isinstance(each, type(Request))]
    return {each.verb: each for each in kinds if "verb" in vars(each)}
