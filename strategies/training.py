"""The stages that train: on gold labels alone, then with pseudo labels too."""

from dataclasses import dataclass

from fewfed.common.recipe.schema import Label, Merge
from fewfed.common.seeds import generator
from fewfed.strategies.exchange import Steps, ask, sample
from fewfed.strategies.merge import weighted_mean
from fewfed.strategies.stage import Stage
from fewfed.strategies.state import State

_FITTED_LOSS = 0.1
_PLATEAU_ROUNDS = 3


@dataclass(frozen=True)
class Averaging:
    """The exchange that ends every training round: sampled holders train, and their weights are merged."""

    devices: int = 5
    epochs: int = 1
    seed: int = 0
    merge: Merge = Merge()  # noqa: RUF009 (immutable)

    def step(self, state: State, stage: str) -> Steps[State]:
        """Notes the mean `loss` that the holders met. With no sound reply the model is unchanged."""
        labelled = [name for name, holder in state.holders.items() if holder.gold + holder.pseudo]
        trainers = sample(labelled, self.devices, generator(self.seed, stage, state.round, "train"))
        shapes = {"weights": state.model["weights"].shape}
        replies = yield from ask(state, "train", trainers, {"epochs": self.epochs}, shapes=shapes)
        updates = [reply for reply in replies.values() if reply.fields["count"] > 0]
        if not updates:
            return state.noting(loss=None)
        counts = [reply.fields["count"] for reply in updates]
        shares = counts if self.merge.weights == "count" else [1] * len(counts)
        weights = weighted_mean([reply.arrays["weights"] for reply in updates], shares)
        loss = sum(reply.fields.get("loss", 0) * reply.fields["count"] for reply in updates) / sum(counts)
        return state.accepting(replies).but(model=state.model | {"weights": weights}).noting(loss=loss)


class Gold(Stage):
    """FedAvg on the gold labels. As a warm-up it ends once their loss is low or has stopped falling."""

    name = "gold"
    gold_only = True

    def __init__(self, most_rounds: int, averaging: Averaging, *, warm_up: bool = False) -> None:
        super().__init__(most_rounds)
        self._averaging, self._warm_up = averaging, warm_up

    def finished(self, state: State) -> bool:
        return super().finished(state) or not any(holder.gold for holder in state.holders.values())

    def round(self, state: State) -> Steps[State]:
        state = yield from self._averaging.step(state, self.name)
        if not self._warm_up or state.notes["loss"] is None:
            return state
        losses = [*state.notes.get("losses", []), state.notes["loss"]]
        earlier, recent = losses[:-_PLATEAU_ROUNDS], losses[-_PLATEAU_ROUNDS:]
        level = bool(earlier) and min(recent) >= min(earlier)
        return state.noting(losses=losses).but(done=level or losses[-1] < _FITTED_LOSS)


class Pseudo(Stage):
    """FedFSL's round: sampled devices relabel their pools, then holders of any labels train."""

    name = "pseudo"

    def __init__(self, most_rounds: int, averaging: Averaging, label: Label) -> None:
        super().__init__(most_rounds)
        self._averaging, self._label = averaging, label

    def round(self, state: State) -> Steps[State]:
        if self._label.rule != "none":
            pooled = [name for name, holder in state.holders.items() if holder.pool]
            random = generator(self._averaging.seed, self.name, state.round, "label")
            labellers = sample(pooled, self._averaging.devices, random)
            state = state.accepting((yield from ask(state, "label", labellers, {"count": self._label.count})))
        return (yield from self._averaging.step(state, self.name))
