"""The exchange at the heart of every training round: sampled clients train, and their updates are merged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from fewfed.common.portable.familiar import without_usual
from fewfed.common.protocol.fedavg import Train, Training
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.schema import Merge
from fewfed.common.seeds import generator
from fewfed.strategies.core.exchange import Query, Steps, ask_each, ask_sums, sample
from fewfed.strategies.core.merge import Merged, Momentum, server_step
from fewfed.strategies.core.state import State

GOLD_DEVICES = 32  # gold labels are so few that all who hold some can take part in each round
Kind = TypeVar("Kind", bound=Training)


@dataclass(frozen=True)
class Averaging:
    devices: int = 5
    epochs: int = 1
    seed: int = 0
    merge: Merge = Merge()  # noqa: RUF009 (immutable)
    examples: Literal["gold", "pool", "all"] = "all"  # `pool`: labelled afresh, in the same exchange
    hold_out: bool = False  # leave the validation fold out
    gold_weight: float = 1
    rounds: int = 1  # that a schedule spans
    posterior_from: int | None = None  # the round from which devices send FedPA's delta
    extra: int = 0  # devices that are asked too, in case some are slow or gone

    def step(self, state: State, stage: str) -> Steps[State]:
        """A whole round."""
        return (yield from self.train(state, self.trainers(state, stage))).but(round=state.round + 1)

    def trainers(self, state: State, stage: str) -> list[str]:
        def able(name: str) -> int:
            client = state.clients[name]
            pool = client.pool if name != SERVER else 0
            return {"gold": client.gold, "pool": pool, "all": client.gold + client.pseudo}[self.examples]

        random = generator(self.seed, stage, state.round, "train")
        return sample(filter(able, state.clients), self.devices, random, state.pods, self.extra)

    def train(self, state: State, trainers: Iterable[str]) -> Steps[State]:
        query = Query.of(state, self.request(Train, state), trainers)
        [merged] = yield from self.merged([query], self.devices)
        return self.stepped(state, merged)

    def request(self, kind: type[Kind], state: State, **more: Any) -> Kind:
        fields = {name: getattr(self, name) for name in ("epochs", "examples", "hold_out", "gold_weight")}
        fields |= {"progress": min(1.0, state.round / max(1, self.rounds)), "weighting": self.merge.weights}
        if self.posterior_from is not None and state.round >= self.posterior_from:
            fields["delta"] = "posterior"
        return kind(**fields | more)

    def merged(self, queries: Sequence[Query], enough: int) -> Steps[list[Merged]]:
        """Only the mean can be had from a sum."""
        if self.merge.rule == "mean":
            return list(map(Merged.of_total, queries, (yield from ask_sums(queries, enough))))
        answers = yield from ask_each(queries, enough)
        return [Merged.of_each(*pair, self.merge) for pair in zip(queries, answers, strict=True)]

    def stepped(self, state: State, merged: Merged) -> State:
        """Batch norm's statistics are averaged, but are no business of the server's optimiser."""
        state = state.accepting(merged.senders)
        if not merged.count:
            return state.reporting(loss=None)
        memory = state.recall(Momentum)
        weights, memory = server_step(state.model.weights, merged.model.weights, memory, self.merge)
        model = Parameters(without_usual(state.model)).but(**merged.model.but(weights=weights))
        return state.but(model=model).keeping(memory).reporting(loss=merged.loss / merged.count)
