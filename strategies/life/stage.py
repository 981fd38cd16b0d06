"""A round over levels, apart or as in InclusiveFL (Liu et al., KDD 2022), which shares their layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fewfed.common.errors import RunError
from fewfed.common.protocol.fedavg import Train
from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.protocol.payload import LEVEL, SERVER
from fewfed.common.recipe.schema import Levels
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import Averaging, Kind
from fewfed.strategies.core.exchange import Query, Steps, sample
from fewfed.strategies.core.merge import Merged, Momentum, server_step
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import ClientInfo, State, arrays, note
from fewfed.strategies.fedavg import Gold
from fewfed.strategies.life.layers import (
    Level,
    Models,
    apportioned,
    averaged,
    by_ratios,
    deepest_fit,
    handed_down,
)


@dataclass(frozen=True)
class Trained:
    """A round's updates, by level."""

    merged: dict[int, Merged]
    asked: list[str]

    @property
    def counts(self) -> dict[int, float]:
        return {depth: own.count for depth, own in self.merged.items()}

    @property
    def means(self) -> Models:
        return {depth: own.model.weights for depth, own in self.merged.items() if own.count}


@dataclass(frozen=True)
class Places:
    depths: dict[str, int] = note({}, "places")  # by client


@dataclass(frozen=True)
class Resting:
    depths: list[int] = note([], "resting")  # of levels that are tuned no more, though they still teach


@dataclass(frozen=True)
class _Momenta:
    """Each level has its own server optimiser."""

    velocities: dict[str, np.ndarray] = arrays("*.velocity")
    squares: dict[str, np.ndarray] = arrays("*.squares")


class Levelled(Stage):
    """Levels that learn apart. Subclasses say how they learn from each other."""

    name, needs_gold = "levels", True

    def __init__(
        self, most_rounds: int, averaging: Averaging, settings: Levels, levels: Sequence[Level]
    ) -> None:
        """`levels` has one for each of the settings' depths, whether it is trained or not."""
        self.most_rounds = most_rounds
        self._averaging, self._settings, self._every_level = averaging, settings, levels
        self.trained_levels = [level for level in levels if level.depth in settings.trained]

    def round(self, state: State) -> Steps[State]:
        state, trained = yield from self._train(self.placed(state))
        state = yield from self._combine(state, trained)
        return state.but(round=state.round + 1)

    def placed(self, state: State) -> State:
        """With every client at a level."""
        state = state.keeping(Places(self.levels(state)))
        if not self.members(state, deepest := self.trained_levels[0].depth):
            raise RunError(
                f"No device with labels is at level {deepest}, so that model would learn nothing. In a new "
                "run, remove it from levels.depths, raise levels.example_s, or set levels.ratios."
            )
        return state

    def tuned(self, state: State) -> list[int]:
        depths, resting = (level.depth for level in self.trained_levels), state.recall(Resting).depths
        return [at for at in depths if at not in resting and state.model.serving(at) == at]

    def estimate(self, device: Workload) -> Work:
        return Gold(self.most_rounds, self._averaging).estimate(device)

    def _combine(self, state: State, trained: Trained) -> Steps[State]:
        yield from ()
        return self._stepped(state, trained.means)

    def levels(self, state: State) -> dict[str, int]:
        """A pod stays together, should a member's capacity change."""
        places = self._places(state)
        return places | {name: min(places[mate] for mate in pod) for pod in state.pods for name in pod}

    def _places(self, state: State) -> dict[str, int]:
        """The server's own worker is at the deepest level, and takes no device's seat."""
        settings = self._settings
        devices = {name: each for name, each in state.clients.items() if name != SERVER}
        if settings.rule in ("small", "large"):
            return dict.fromkeys(state.clients, settings.trained[0])
        if settings.ratios:
            known = state.levels | state.recall(Places).depths
            placed = {name: depth for name, depth in known.items() if name in devices}
            places = by_ratios(devices, placed, settings.depths, settings.ratios)
        else:
            levels, example_s = self._every_level, settings.example_s
            places = {name: deepest_fit(each, levels, example_s) for name, each in devices.items()}
        return places | dict.fromkeys(state.clients.keys() & {SERVER}, settings.depths[0])

    def members(self, state: State, depth: int) -> list[str]:
        depths = state.recall(Places).depths
        return [name for name, own in state.clients.items() if self._can_train(own) and depths[name] == depth]

    def everyone(self, state: State, depth: int) -> list[str]:
        """At that level, with labels or without."""
        return [name for name, own in state.recall(Places).depths.items() if own == depth]

    def _can_train(self, client: ClientInfo) -> bool:
        return bool(client.gold)

    def _sampled(self, state: State) -> dict[int, list[str]]:
        """Every level that has devices is sampled in every round, unless it rests."""
        members = {
            level.depth: own for level in self.trained_levels if (own := self.members(state, level.depth))
        }
        total = max(self._averaging.devices + self._averaging.extra, len(members))
        seats = dict(zip(members, apportioned(total, list(map(len, members.values()))), strict=True))
        random = generator(self._averaging.seed, self.name, state.round)
        drawn = {depth: sample(members[depth], count, random, state.pods) for depth, count in seats.items()}
        tuned = self.tuned(state)
        return {at.depth: drawn.get(at.depth, []) if at.depth in tuned else [] for at in self.trained_levels}

    def _request(self, kind: type[Kind], state: State, **more: Any) -> Kind:
        """Where heads have found the fleet's class shares, devices correct for their own."""
        return self._averaging.request(kind, state, class_shares=self._shares(state), **more)

    def _shares(self, state: State) -> np.ndarray:
        return state.unfitted["class_shares"] if state.unfitted else NONE

    def _train(self, state: State) -> Steps[tuple[State, Trained]]:
        request, trainers = self._request(Train, state), self._sampled(state)
        queries = [Query.of(self.at(state, depth), request, names) for depth, names in trainers.items()]
        return self._trained(state, trainers, (yield from self._averaging.merged(queries, self._enough)))

    def _trained(
        self, state: State, trainers: dict[int, list[str]], merged: list[Merged]
    ) -> tuple[State, Trained]:
        count, loss = sum(own.count for own in merged), sum(own.loss for own in merged)
        state = state.accepting({name: said for own in merged for name, said in own.senders.items()})
        asked = [name for names in trainers.values() for name in names]
        trained = Trained(dict(zip(trainers, merged, strict=True)), asked)
        return state.reporting(loss=loss / count if count else None), trained

    @property
    def _enough(self) -> int:
        return max(self._averaging.devices, len(self.trained_levels))

    def _stepped(self, state: State, targets: Models) -> State:
        models, momenta = self.models(state.model), state.recall(_Momenta)
        for depth, target in targets.items():
            own = Momentum(momenta.velocities.get(key := str(depth), NONE), momenta.squares.get(key, NONE))
            models[depth], own = server_step(models[depth], target, own, self._averaging.merge)
            momenta = _Momenta(momenta.velocities | {key: own.velocity}, momenta.squares | {key: own.squares})
        return self._with(state, models).keeping(momenta)

    def models(self, model: Parameters) -> Models:
        return {level.depth: model[self._key(level.depth)] for level in self.trained_levels}

    def parameters(self, models: Models) -> Parameters:
        return Parameters({self._key(depth): weights for depth, weights in models.items()})

    def _key(self, depth: int) -> str:
        return "weights" if depth == self.trained_levels[0].depth else f"{LEVEL}{depth}"

    def at(self, state: State, depth: int) -> State:
        """With one level's model alone."""
        model = state.model
        head = model.head if depth == self.trained_levels[0].depth else model.level_head(depth)
        return state.but(model=Parameters(head, weights=model[self._key(depth)]), ref=state.ref.at(depth))

    def with_level(self, model: Parameters, depth: int, own: Parameters) -> Parameters:
        """The inverse of `at`."""
        model = model.but(**self.parameters({depth: own.weights}))
        deepest = depth == self.trained_levels[0].depth
        return model.with_head(own.head) if deepest else model.with_level_head(depth, own.head)

    def _with(self, state: State, models: Models) -> State:
        return state.but(model=state.model.but(**self.parameters(models)))


@dataclass(frozen=True)
class _Handed:
    momenta: dict[str, np.ndarray] = arrays("handed.*")  # by the depth that receives it


class Inclusive(Levelled):
    def _combine(self, state: State, trained: Trained) -> Steps[State]:
        yield from ()
        models = self.models(state.model)
        beta = self._settings.momentum
        handed = state.recall(_Handed).momenta
        updates = {depth: models[depth] - mean for depth, mean in trained.means.items()}
        for upper, lower in pairwise(self.trained_levels):
            key = str(lower.depth)
            if lower.depth in updates:
                own, momentum = updates[lower.depth], handed.get(key)
                if momentum is None:  # zeros, in the top layer alone
                    momentum = handed_down(np.zeros_like(models[upper.depth]), upper, lower)
                updates[lower.depth] = np.where(np.isnan(momentum), own, beta * momentum + (1 - beta) * own)
            if upper.depth in updates:
                handed[key] = handed_down(updates[upper.depth], upper, lower)
        state = self._stepped(state, {depth: models[depth] - update for depth, update in updates.items()})
        state = self._with(state, averaged(self.models(state.model), self.trained_levels, trained.counts))
        return state.keeping(_Handed(handed))
