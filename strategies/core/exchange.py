"""One verb sent to named holders, and what a stage gets back."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from fewfed.common.protocol.payload import SERVER, Arrays, Payload
from fewfed.strategies.core.state import State


@dataclass(frozen=True)
class Exchange:
    verb: str
    snapshots: dict[str, str | None]  # who is asked, and the snapshot that each starts from
    request: Payload
    shapes: Mapping[str, tuple[int, ...]]  # of the arrays that a reply must have
    personal: Mapping[str, Arrays]  # further arrays, by the holder that they are for
    personal_fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    trains: str | None = None  # the array sent whose shape a reply's weights must have, where holders' differ
    enough: int | None = None  # of a round of updates: the devices whose replies end it

    def arrays_for(self, name: str) -> Arrays:
        return self.request.arrays | self.personal.get(name, {})

    def fields_for(self, name: str) -> dict[str, Any]:
        return {**self.request.fields, **self.personal_fields.get(name, {}), "verb": self.verb}

    def shapes_for(self, name: str) -> Mapping[str, tuple[int, ...]]:
        return {"weights": self.arrays_for(name)[self.trains].shape} if self.trains else self.shapes


Replies = dict[str, Payload]  # the sound ones, in name order
Result = TypeVar("Result")
Steps = Generator[Exchange, Replies, Result]


def ask(
    state: State,
    verb: str,
    names: Iterable[str],
    fields: Mapping[str, Any] | None = None,
    arrays: Arrays | None = None,
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    personal: Mapping[str, Arrays] | None = None,
    enough: int | None = None,
) -> Steps[Replies]:
    """Send the state's model, and `arrays` beside it. With nobody to ask, there is no exchange."""
    snapshots = {name: state.clients[name].snapshot for name in sorted(names)}
    if not snapshots:
        return {}
    request = Payload(dict(fields or {}), state.model | (arrays or {}))
    return (yield Exchange(verb, snapshots, request, shapes or {}, personal or {}, enough=enough))


def sample(names: Iterable[str], count: int, random: np.random.Generator) -> list[str]:
    """Uniformly without replacement. The server's own worker is never sampled: it always takes part."""
    names = sorted(names)
    devices = [name for name in names if name != SERVER]
    chosen = [devices[at] for at in random.permutation(len(devices))[:count]]
    return chosen + [SERVER] * (SERVER in names)
