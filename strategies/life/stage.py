"""A round over levels: each device trains its own level's model, and each level takes its own step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord

from fewfed.common.errors import RunError
from fewfed.common.protocol.payload import HEAD, LEVEL, SERVER, Arrays, Payload
from fewfed.common.recipe.schema import Levels
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.exchange import Exchange, Replies, Steps, sample
from fewfed.strategies.core.merge import combined, server_step, shares_of
from fewfed.strategies.core.stage import Stage, flat, shaped
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.life.election import apportioned, by_ratios, deepest_fit
from fewfed.strategies.life.layers import Level, Models


@dataclass(frozen=True)
class Trained:
    """A round's updates, by level."""

    replies: dict[int, Replies]
    asked: list[str]

    @property
    def counts(self) -> dict[int, float]:
        return {
            depth: sum(each.fields["count"] for each in own.values()) for depth, own in self.replies.items()
        }


class Levelled(Stage):
    """Levels that learn apart. Subclasses say how they learn from each other.

    Under stock `Strategy.start`, the arrays' keys are "DEPTH/NAME". A node is sent its own `level`'s arrays,
    by their names alone.
    """

    name = "levels"

    def __init__(
        self, most_rounds: int, averaging: Averaging, settings: Levels, levels: Sequence[Level]
    ) -> None:
        """`levels` has one for each of the settings' depths, whether it is trained or not."""
        super().__init__(most_rounds)
        self._averaging, self._settings, self._every_level = averaging, settings, levels
        self._levels = [level for level in levels if level.depth in settings.trained]

    def finished(self, state: State) -> bool:
        return super().finished(state) or not any(client.gold for client in state.clients.values())

    def round(self, state: State) -> Steps[State]:
        state = state.noting(places=self._places(state))
        if not self._members(state, deepest := self._levels[0].depth):
            raise RunError(
                f"No device with labels is at level {deepest}, so that model would learn nothing. In a new "
                "run, remove it from levels.depths, raise levels.example_s, or set levels.ratios."
            )
        state, trained = yield from self._train(state)
        state = yield from self._combine(state, trained)
        return state.but(round=state.round + 1)

    def _combine(self, state: State, trained: Trained) -> Steps[State]:
        yield from ()
        return self._stepped(state, {depth: self._mean(own) for depth, own in trained.replies.items() if own})

    def _places(self, state: State) -> dict[str, int]:
        """The server's own worker is at the deepest level, and takes no device's seat."""
        settings, devices = (
            self._settings,
            {name: each for name, each in state.clients.items() if name != SERVER},
        )
        if settings.rule in ("small", "large"):
            return dict.fromkeys(state.clients, settings.trained[0])
        if settings.ratios:
            placed = {name: depth for name, depth in state.notes.get("places", {}).items() if name in devices}
            places = by_ratios(devices, placed, settings.depths, settings.ratios)
        else:
            places = {
                name: deepest_fit(each, self._every_level, settings.example_s)
                for name, each in devices.items()
            }
        return places | dict.fromkeys(state.clients.keys() & {SERVER}, settings.depths[0])

    def _members(self, state: State, depth: int) -> list[str]:
        return [
            name
            for name, each in state.clients.items()
            if self._can_train(each) and state.notes["places"][name] == depth
        ]

    def _can_train(self, client: ClientInfo) -> bool:
        return bool(client.gold)

    def _sampled(self, state: State) -> list[str]:
        """Every level that has devices is sampled in every round."""
        members = {level.depth: own for level in self._levels if (own := self._members(state, level.depth))}
        seats = apportioned(
            max(self._averaging.devices + self._averaging.extra, len(members)),
            list(map(len, members.values())),
        )
        random = generator(self._averaging.seed, self.name, state.round)
        return [
            name
            for own, count in zip(members.values(), seats, strict=True)
            for name in sample(own, count, random)
        ]

    def _train(self, state: State) -> Steps[tuple[State, Trained]]:
        asked = self._sampled(state)
        arrays = {name: self._model_at(state, state.notes["places"][name]) for name in asked}
        return self._trained(state, asked, (yield from self._ask(state, "train", arrays, "weights")))

    def _trained(self, state: State, asked: list[str], replies: Replies) -> tuple[State, Trained]:
        places = state.notes["places"]
        by_level = {
            depth: {
                name: each for name, each in replies.items() if places[name] == depth and each.fields["count"]
            }
            for depth in self._models(state)
        }
        trained = Trained(by_level, asked)
        losses = sum(each.fields.get("loss", 0) * each.fields["count"] for each in replies.values())
        total = sum(trained.counts.values())
        return state.accepting(replies).noting(loss=losses / total if total else None), trained

    def _ask(
        self, state: State, verb: str, arrays: Mapping[str, Arrays], trains: str, **more: Any
    ) -> Steps[Replies]:
        if not arrays:
            return {}
        snapshots = {name: state.clients[name].snapshot for name in sorted(arrays)}
        levels = {name: {"level": state.notes["places"][name]} for name in arrays}
        request = Payload(self._averaging.fields(state) | more)
        enough = max(self._averaging.devices, len(self._levels)) if trains == "weights" else None
        return (yield Exchange(verb, snapshots, request, {}, arrays, levels, trains, enough))

    def _shares(self, replies: Replies) -> list[float]:
        return shares_of([each.fields for each in replies.values()], self._averaging.merge.weights)

    def _mean(self, replies: Replies) -> np.ndarray:
        return combined(list(replies.values()), "weights", self._averaging.merge)

    def _stepped(self, state: State, targets: Models) -> State:
        """Each level has its own server optimiser."""
        models, memory = self._models(state), dict(state.memory)
        for depth, target in targets.items():
            prefix = f"{depth}."
            own = {key.removeprefix(prefix): array for key, array in memory.items() if key.startswith(prefix)}
            models[depth], own = server_step(models[depth], target, own, self._averaging.merge)
            memory |= {prefix + key: array for key, array in own.items()}
        return self._with(state, models).but(memory=memory)

    def _key(self, depth: int) -> str:
        return "weights" if depth == self._levels[0].depth else f"{LEVEL}{depth}"

    def _models(self, state: State) -> Models:
        return {level.depth: state.model[self._key(level.depth)] for level in self._levels}

    def _model_at(self, state: State, depth: int) -> Arrays:
        """Any head in closed form is the deepest level's."""
        head = {
            name: state.model[name] for name in HEAD if name in state.model and self._key(depth) == "weights"
        }
        return {"weights": state.model[self._key(depth)], **head}

    def _with(self, state: State, models: Models) -> State:
        return state.but(model=state.model | {self._key(depth): weights for depth, weights in models.items()})

    def _layout_of(self, depth: int) -> dict[str, Array]:
        level = next(level for level in self._levels if level.depth == depth)
        return {name: self._layout[f"{depth}/{name}"] for name in level.sizes}

    def _model_in(self, arrays: ArrayRecord) -> Arrays:
        return {self._key(level.depth): flat(self._layout_of(level.depth)) for level in self._levels}

    def _arrays_of(self, model: Arrays) -> ArrayRecord:
        parts = {
            each.depth: shaped(model[self._key(each.depth)], self._layout_of(each.depth))
            for each in self._levels
        }
        return ArrayRecord(
            {f"{depth}/{name}": array for depth, own in parts.items() for name, array in own.items()}
        )

    def _to_evaluate(self, arrays: ArrayRecord, name: str) -> tuple[ArrayRecord, dict[str, int]]:
        depth = self._state.notes["places"][name]
        return ArrayRecord({key: arrays[f"{depth}/{key}"] for key in self._layout_of(depth)}), {
            "level": depth
        }

    def _records(self, exchange: Exchange, name: str) -> dict[str, ArrayRecord]:
        arrays, fields = exchange.arrays_for(name), exchange.fields_for(name)
        records = {"arrays": shaped(arrays["weights"], self._layout_of(fields["level"]))}
        if "student" in arrays:
            records["student"] = shaped(arrays["student"], self._layout_of(fields["student_level"]))
        return records
