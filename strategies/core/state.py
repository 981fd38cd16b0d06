"""The one value that holds all that the server has learnt."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fewfed.common.protocol.payload import HEAD, Arrays, Payload


@dataclass(frozen=True)
class ClientInfo:
    """What the server knows of a device, or of its own labels."""

    gold: int = 0
    pool: int = 0
    pseudo: int = 0
    snapshot: str | None = None
    memory_bytes: float = 0
    flops_per_s: float = 0


@dataclass(frozen=True)
class State:
    model: Arrays  # "weights", the flat trainable tensors; any statistics; the head, if a stage has set one
    clients: dict[str, ClientInfo] = field(default_factory=dict)
    round: int = 0  # rounds of this stage that have shaped the model
    done: bool = False  # this stage needs no more
    notes: dict[str, Any] = field(default_factory=dict)  # the stage's own memory, as JSON
    memory: Arrays = field(default_factory=dict)  # and as arrays
    forks: dict[str, "State"] = field(default_factory=dict)  # states that the stage may return to

    def but(self, **changes: Any) -> "State":
        return replace(self, **changes)

    def noting(self, **notes: Any) -> "State":
        return self.but(notes=self.notes | notes)

    def with_head(self, head: Arrays) -> "State":
        """In place of any that the model has."""
        return self.but(model={name: array for name, array in self.model.items() if name not in HEAD} | head)

    def bare(self) -> "State":
        """Without its forks and arrays of memory, to be kept as a fork."""
        return self.but(memory={}, forks={})

    def accepting(self, replies: Mapping[str, Payload]) -> "State":
        """With the counts and snapshots that these replies report."""
        clients = dict(self.clients)
        for name, reply in replies.items():
            known = vars(clients.get(name, ClientInfo()))
            clients[name] = ClientInfo(**{key: reply.fields.get(key, value) for key, value in known.items()})
        return self.but(clients=dict(sorted(clients.items())))

    def snapshots(self, name: str) -> Iterator[str]:
        """Those of one holder that this state or a fork of it still needs."""
        if name in self.clients and (snapshot := self.clients[name].snapshot):
            yield snapshot
        for fork in self.forks.values():
            yield from fork.snapshots(name)

    def packed(self, prefix: str = "") -> Payload:
        forks = {name: fork.packed(f"{prefix}{name}/") for name, fork in self.forks.items()}
        fields = {
            "model": list(self.model),
            "holders": {name: vars(client) for name, client in self.clients.items()},
            "round": self.round,
            "done": self.done,
            "notes": self.notes,
            "memory": list(self.memory),
            "forks": {name: fork.fields for name, fork in forks.items()},
        }
        arrays = {prefix + name: array for name, array in self.model.items()}
        arrays |= {f"{prefix}memory.{name}": array for name, array in self.memory.items()}
        return Payload(
            fields, arrays | {name: array for fork in forks.values() for name, array in fork.arrays.items()}
        )

    @classmethod
    def unpacked(cls, fields: dict[str, Any], arrays: Arrays, prefix: str = "") -> "State":
        return cls(
            {name: arrays[prefix + name] for name in fields["model"]},
            {name: ClientInfo(**client) for name, client in fields["holders"].items()},
            fields["round"],
            fields["done"],
            fields["notes"],
            {name: arrays[f"{prefix}memory.{name}"] for name in fields["memory"]},
            {name: cls.unpacked(fork, arrays, f"{prefix}{name}/") for name, fork in fields["forks"].items()},
        )
