"""How a stage asks its clients: for the sum of their replies or, if that will not do, for each one's own."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import numpy as np

from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.message import Envelope, R, Request
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import SERVER
from fewfed.strategies.core.state import State


@dataclass(frozen=True)
class Query(Generic[R]):
    """One request about one model."""

    request: Request[R]
    ref: ModelRef
    model: Parameters
    snapshots: dict[str, str | None]  # who is asked, and the snapshot that each starts from
    personal: Mapping[str, Request[R]] = field(default_factory=dict)  # the request, as some clients get it

    @classmethod
    def of(
        cls,
        state: State,
        request: Request[R],
        names: Iterable[str],
        personal: Mapping[str, Any] | None = None,
    ) -> "Query[R]":
        snapshots = {name: state.clients[name].snapshot for name in sorted(names)}
        return cls(request, state.ref, state.model, snapshots, personal or {})

    def request_for(self, name: str) -> Request[R]:
        return self.personal.get(name, self.request)


@dataclass(frozen=True)
class Exchange:
    """Queries sent together, to different clients. Each gets a `Total` if `summed`, else an `Each`."""

    queries: Sequence[Query]
    summed: bool
    enough: int | None = None  # of a round of updates: the devices whose replies end it

    @property
    def asked(self) -> dict[str, Query]:
        return dict(sorted((name, query) for query in self.queries for name in query.snapshots))


@dataclass(frozen=True)
class Total(Generic[R]):
    senders: dict[str, Envelope]  # of the sound replies, in name order
    sums: R


@dataclass(frozen=True)
class Each(Generic[R]):
    senders: dict[str, Envelope]
    replies: Mapping[str, R]  # each may be read from disk when it is looked up


Result = TypeVar("Result")
Steps = Generator[Exchange, Any, Result]


def ask_sum(state: State, request: Request[R], names: Iterable[str]) -> Steps[Total[R]]:
    """About the state's model. Under masks, their pod-mates are asked too, and add whatever they have."""
    return (yield from ask_sums([Query.of(state, request, names)]))[0]


def ask_sums(queries: Sequence[Query[R]], enough: int | None = None) -> Steps[list[Total[R]]]:
    """With nobody to ask, there is no exchange."""
    if any(query.snapshots for query in queries):
        return (yield Exchange(queries, True, enough))
    return [Total({}, cast(R, query.request.reply())) for query in queries]


def ask_each(queries: Sequence[Query[R]], enough: int | None = None) -> Steps[list[Each[R]]]:
    """The only way in which a stage sees one device's numbers."""
    if any(query.snapshots for query in queries):
        return (yield Exchange(queries, False, enough))
    return [Each({}, {}) for _ in queries]


class Round:
    """While there is an `exchange`, give its answers to `advance`. Then there is a `result`."""

    exchange: Exchange | None
    result: State

    def __init__(self, steps: Steps[State]) -> None:
        self._steps = steps
        self.advance(None)

    def advance(self, answers: Sequence[Total | Each] | None) -> None:
        try:
            self.exchange = self._steps.send(answers)
        except StopIteration as end:
            self.exchange, self.result = None, end.value


def in_pods(names: Iterable[str], pods: Iterable[Sequence[str]]) -> list[list[str]]:
    """One that has no pod is alone."""
    first = {name: pod[0] for pod in pods for name in pod}
    by_pod: dict[str, list[str]] = {}
    for name in sorted(names):
        by_pod.setdefault(first.get(name, name), []).append(name)
    return [*by_pod.values()]


def sample(
    names: Iterable[str],
    count: int,
    random: np.random.Generator,
    pods: Iterable[Sequence[str]] = (),
    extra: int = 0,
) -> list[str]:
    """Uniformly without replacement, in whole `pods`, until there are `count` and then `extra` more.

    The server's own worker is never sampled: it always takes part.
    """
    names = sorted(names)
    groups, chosen = in_pods((name for name in names if name != SERVER), pods), list[str]()
    drawn = (groups[at] for at in random.permutation(len(groups)))
    for more in (count, extra):
        wanted = len(chosen) + more
        while len(chosen) < wanted and (group := next(drawn, None)):
            chosen += group
    return chosen + [SERVER] * (SERVER in names)
