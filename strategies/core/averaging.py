"""The exchange at the heart of every training round: sampled holders train, and their weights are merged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fewfed.common.protocol.payload import SERVER, Arrays
from fewfed.common.recipe.schema import Merge
from fewfed.common.seeds import generator
from fewfed.strategies.core.exchange import Replies, Steps, ask, sample
from fewfed.strategies.core.merge import combined, server_step, shares_of, weighted_mean
from fewfed.strategies.core.state import State

GOLD_DEVICES = 32  # gold labels are so few that all who hold some can take part in each round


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
        replies = yield from self.ask(state, self.trainers(state, stage))
        return self.merged(state, replies).but(round=state.round + 1)

    def trainers(self, state: State, stage: str) -> list[str]:
        def able(name: str) -> int:
            client = state.clients[name]
            pool = client.pool if name != SERVER else 0
            return {"gold": client.gold, "pool": pool, "all": client.gold + client.pseudo}[self.examples]

        return sample(
            filter(able, state.clients),
            self.devices + self.extra,
            generator(self.seed, stage, state.round, "train"),
        )

    def ask(
        self,
        state: State,
        trainers: Iterable[str],
        arrays: Arrays | None = None,
        personal: Mapping[str, Arrays] | None = None,
        verb: str = "train",
        more: Mapping[str, int] | None = None,
    ) -> Steps[Replies]:
        shapes = {name: state.model[name].shape for name in self._merged_names(state)}
        return ask(
            state,
            verb,
            trainers,
            {**self.fields(state), **(more or {})},
            arrays,
            shapes,
            personal,
            self.devices,
        )

    def fields(self, state: State) -> dict[str, Any]:
        """Of a request to train."""
        fields = {name: getattr(self, name) for name in ("epochs", "examples", "hold_out", "gold_weight")}
        if self.posterior_from is not None and state.round >= self.posterior_from:
            fields["delta"] = "posterior"
        return fields | {"progress": min(1.0, state.round / max(1, self.rounds))}

    def merged(self, state: State, replies: Replies) -> State:
        """Notes the holders' mean `loss`. With no sound reply the model is unchanged."""
        state = state.accepting(replies)
        updates = [reply for reply in replies.values() if reply.fields["count"] > 0]
        if not updates:
            return state.noting(loss=None)
        figures = [reply.fields for reply in updates]
        shares = shares_of(figures, self.merge.weights)
        model = {name: combined(updates, name, self.merge) for name in self._merged_names(state)}
        if "statistics" in model:  # the variance of a mixture includes that of its parts' means
            means = np.stack([reply.arrays["statistics"][0] for reply in updates])
            model["statistics"][1] += weighted_mean(list((means - model["statistics"][0]) ** 2), shares)
        model["weights"], memory = server_step(
            state.model["weights"], model["weights"], state.memory, self.merge
        )
        loss = sum(each.get("loss", 0) * each["count"] for each in figures) / sum(shares_of(figures, "count"))
        return state.but(model=state.model | model, memory=state.memory | memory).noting(loss=loss)

    def _merged_names(self, state: State) -> list[str]:
        """Batch norm's statistics are averaged, but are no business of the server's optimiser."""
        return ["weights", *["statistics"] * ("statistics" in state.model and self.examples != "pool")]
