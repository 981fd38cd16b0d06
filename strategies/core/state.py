"""The one value that holds all that the server has learnt.

A stage declares what it remembers as a frozen dataclass whose fields are made by `note`, `number`, `array`,
`arrays`, `fork` and `forks`. These give the names under which a checkpoint stores them.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import numpy as np

from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.protocol.payload import Arrays, Payload

Memory = TypeVar("Memory")
_NOTES, _ARRAYS, _FORKS = "notes", "memory", "forks"


def _stored(part: str, default: Any, name: str | None, **more: bool) -> Any:
    return field(default_factory=lambda: default, metadata={"part": part, "name": name, **more})


def note(default: Any = None, name: str | None = None) -> Any:
    """A JSON value."""
    return _stored(_NOTES, default, name)


def number(default: float = 0) -> Any:
    return _stored(_ARRAYS, default, None, scalar=True)


def array(name: str | None = None) -> Any:
    """Empty until it is set."""
    return _stored(_ARRAYS, NONE, name)


def arrays(pattern: str) -> Any:
    """A dict of them, whose keys take the place of `*`."""
    return _stored(_ARRAYS, {}, pattern)


def fork() -> Any:
    """A state that the stage may return to, or None."""
    return _stored(_FORKS, None, None)


def forks(pattern: str) -> Any:
    return _stored(_FORKS, {}, pattern)


@dataclass(frozen=True)
class Figures:
    """What a round adds to its line of rounds.jsonl."""

    loss: float | None = note()
    held_out_score: float | None = note()
    trial: tuple[int, ...] | None = note()
    leaders: dict[str, list[str]] | None = note()  # noqa: RUF009 (a field)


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
    model: Parameters
    clients: dict[str, ClientInfo] = field(default_factory=dict)
    round: int = 0  # rounds of this stage that have shaped the model
    done: bool = False  # this stage needs no more
    unfitted: Parameters | None = None  # for the next stage: a model that has not seen the validation fold
    ref: ModelRef = ModelRef(fingerprint="")  # noqa: RUF009 (immutable)
    pods: list[list[str]] = field(default_factory=list)  # of devices that are summed only together
    levels: dict[str, int] = field(default_factory=dict)  # each client's depth, where the method has several
    _stored: Mapping[tuple[str, str], Any] = field(default_factory=dict)  # by part and name

    def but(self, **changes: Any) -> "State":
        return replace(self, **changes)

    def recall(self, kind: type[Memory]) -> Memory:
        values = {}
        for each in fields(kind):  # type: ignore[arg-type]
            part, name = each.metadata["part"], each.metadata["name"] or each.name
            if "*" in name:
                values[each.name] = {key: self._stored[at] for at, key in self._matches(part, name)}
            elif (value := self._stored.get((part, name))) is not None:
                values[each.name] = value.item() if "scalar" in each.metadata else value
        return kind(**values)

    def keeping(self, memory: Any, **changes: Any) -> "State":
        """With this record, so changed, in place of the last of its kind."""
        stored, memory = dict(self._stored), replace(memory, **changes)
        for each in fields(memory):
            part, name = each.metadata["part"], each.metadata["name"] or each.name
            value = getattr(memory, each.name)
            if "*" in name:
                stored |= {at: None for at, _ in self._matches(part, name)}
                stored |= {(part, name.replace("*", key)): own for key, own in value.items()}
            else:
                stored[part, name] = np.array([value]) if "scalar" in each.metadata else value
        kept = {at: each for at, each in stored.items() if each is not None and each is not NONE}
        return self.but(_stored=kept)

    @property
    def figures(self) -> Figures:
        return self.recall(Figures)

    def reporting(self, **figures: Any) -> "State":
        return self.keeping(self.figures, **figures)

    @property
    def begun(self) -> bool:
        return bool(self.round or self._part(_NOTES))

    def for_next_stage(self) -> "State":
        return self.but(round=0, done=False, _stored={})

    def bare(self) -> "State":
        """With only the notes of its memory, to be kept as a fork."""
        notes = {at: each for at, each in self._stored.items() if at[0] == _NOTES}
        return self.but(unfitted=None, _stored=notes)

    def with_head(self, head: Arrays) -> "State":
        return self.but(model=self.model.with_head(head))

    def having(self, examples: str) -> list[str]:
        """The clients that have some `gold`, `pool` or `pseudo` examples."""
        return [name for name, client in self.clients.items() if getattr(client, examples)]

    def accepting(self, said: Mapping[str, Any]) -> "State":
        """With the counts and snapshots that these envelopes or descriptions give."""
        clients = dict(self.clients)
        for name, own in said.items():
            known = clients.get(name, ClientInfo())
            told = {key: value for key in vars(known) if (value := getattr(own, key, None)) is not None}
            clients[name] = replace(known, **told)
        return self.but(clients=dict(sorted(clients.items())))

    def snapshots(self, name: str) -> Iterator[str]:
        """Those of one client that this state or a fork of it still needs."""
        if name in self.clients and (snapshot := self.clients[name].snapshot):
            yield snapshot
        for each in self._part(_FORKS).values():
            yield from each.snapshots(name)

    def packed(self, prefix: str = "") -> Payload:
        states = self._part(_FORKS) | ({"unfitted": State(self.unfitted)} if self.unfitted else {})
        packed = {name: each.packed(f"{prefix}{name}/") for name, each in states.items()}
        values = {
            "model": list(self.model),
            "holders": {name: vars(client) for name, client in self.clients.items()},
            "round": self.round,
            "done": self.done,
            "pods": self.pods,
            "levels": self.levels,
            _NOTES: self._part(_NOTES),
            _ARRAYS: list(self._part(_ARRAYS)),
            _FORKS: {name: each.fields for name, each in packed.items()},
        }
        own = {prefix + name: each for name, each in self.model.items()}
        own |= {f"{prefix}memory.{name}": each for name, each in self._part(_ARRAYS).items()}
        own |= {name: its for each in packed.values() for name, its in each.arrays.items()}
        return Payload(values, own)

    @classmethod
    def unpacked(cls, values: dict[str, Any], stored: Arrays, ref: ModelRef, prefix: str = "") -> "State":
        forked = values[_FORKS].items()
        states = {name: cls.unpacked(each, stored, ref, f"{prefix}{name}/") for name, each in forked}
        unfitted = states.pop("unfitted", None)
        memory = {name: stored[f"{prefix}memory.{name}"] for name in values[_ARRAYS]}
        parts = {_NOTES: values[_NOTES], _ARRAYS: memory, _FORKS: states}
        return cls(
            Parameters({name: stored[prefix + name] for name in values["model"]}),
            {name: ClientInfo(**client) for name, client in values["holders"].items()},
            values["round"],
            values["done"],
            unfitted.model if unfitted else None,
            ref,
            values.get("pods", []),
            values.get("levels", {}),
            {(part, name): each for part, own in parts.items() for name, each in own.items()},
        )

    def _part(self, wanted: str) -> dict[str, Any]:
        return {name: each for (part, name), each in self._stored.items() if part == wanted}

    def _matches(self, part: str, pattern: str) -> list[tuple[tuple[str, str], str]]:
        match = re.compile(re.escape(pattern).replace(r"\*", "(.*)")).fullmatch
        return [((part, name), found[1]) for name in self._part(part) if (found := match(name))]
