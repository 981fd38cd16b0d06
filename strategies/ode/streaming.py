"""ODE's server: rounds on devices' buffers, the global gradient that they value by, and the storage plan."""

from collections.abc import Iterable

import numpy as np

from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Keep, Label
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.exchange import Replies, Steps, ask, sample
from fewfed.strategies.core.merge import weighted_mean
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State
from fewfed.strategies.ode.storage import class_weights_of, quotas_of

_DRIFT = 0.1  # of all arrivals, at which the plan is renewed
_MISSES = 2  # in a row, after which a device is taken to have left
_EXACT_DEVICES = 10


class Streaming(Stage):
    """Its memory has each device's last `velocities` and `gradient`, and the plan made from them."""

    name = "stream"

    def __init__(
        self,
        most_rounds: int,
        averaging: Averaging,
        keep: Keep,
        capacity: int,
        lead: int = 1,
        label: Label | None = None,
    ) -> None:
        """Streams run for `lead` rounds before training starts, so that there are velocities to plan by."""
        super().__init__(most_rounds)
        self._averaging, self._keep, self._capacity, self._lead = averaging, keep, capacity, lead
        self._label = label or Label()

    def fields(self, state: State) -> dict[str, int]:
        """The streams' clock and, under a pace, the share of pseudo labels that this round uses."""
        clock = {"clock": self._lead + state.round}
        if not self._label.pace:
            return clock
        every, _, step = self._label.pace
        return clock | {"percent": min(self._label.most_percent, step * (state.round // every + 1))}

    def welcomed(self, state: State) -> Steps[State]:
        """Hear from devices that are new, and tell them what follows from that."""
        clock = self.fields(state)
        if newcomers := [name for name in state.clients if name not in state.notes.get("misses", {})]:
            state = self.heard(state, newcomers, (yield from ask(state, "listen", newcomers, clock)))
            if self._keep.plan or self._keep.rule == "valuable":
                shared, personal = self.news(state, newcomers)
                replies = yield from ask(state, "listen", newcomers, clock, shared, personal=personal)
                state = state.accepting(replies)
        return state

    def round(self, state: State) -> Steps[State]:
        state = yield from self.welcomed(state)
        trainers = sample(
            state.clients,
            self._averaging.devices + self._averaging.extra,
            generator(self._averaging.seed, self.name, state.round),
        )
        shared, personal = self.news(state, trainers)
        if self._keep.gradient == "exact":
            shared |= yield from self._exact_direction(state)
        replies = yield from self._averaging.ask(
            state, trainers, shared, personal, "rehearse", self.fields(state)
        )
        return self.heard(self._averaging.merged(state, replies), trainers, replies).but(
            round=state.round + 1
        )

    def news(self, state: State, names: Iterable[str]) -> tuple[Arrays, dict[str, Arrays]]:
        """A device that the plan gives nothing, since it has seen nothing yet, stores what it likes."""
        shared: Arrays = {
            name: state.memory[name] for name in ("direction", "class_weights") if name in state.memory
        }
        quotas = dict(zip(state.notes.get("planned", []), state.memory.get("quotas", []), strict=True))
        return shared, {
            name: {"quotas": quotas[name]} for name in names if name in quotas and quotas[name].any()
        }

    def _exact_direction(self, state: State) -> Steps[Arrays]:
        random = generator(self._averaging.seed, self.name, state.round, "exact")
        replies = (yield from ask(state, "foresee", sample(state.clients, _EXACT_DEVICES, random))).values()
        gradients, counts = (
            [reply.arrays["gradient"] for reply in replies],
            [reply.fields["count"] for reply in replies],
        )
        return {"direction": weighted_mean(gradients, counts)} if replies else {}

    def heard(self, state: State, asked: Iterable[str], replies: Replies) -> State:
        """With no new arrivals, a device's last gradient stands."""
        misses = state.notes.get("misses", {})
        misses = misses | {name: 0 if name in replies else misses.get(name, 0) + 1 for name in asked}
        memory = dict(state.memory)
        for name, reply in replies.items():
            memory |= {
                f"{key}.{name}": reply.arrays[key]
                for key in ("velocities", "gradient")
                if key in reply.arrays
            }
        present = [
            name for name in sorted(misses) if misses[name] < _MISSES and f"velocities.{name}" in memory
        ]
        speeds = {
            name: memory[f"velocities.{name}"].sum() for name in present if f"gradient.{name}" in memory
        }
        if sum(speeds.values()):
            memory["direction"] = weighted_mean(
                [memory[f"gradient.{name}"] for name in speeds], list(speeds.values())
            )
        state = state.accepting(replies).but(memory=memory).noting(misses=misses)
        return self._planned(state, present) if self._keep.plan and present else state

    def _planned(self, state: State, present: list[str]) -> State:
        velocities = np.stack([state.memory[f"velocities.{name}"] for name in present])
        if present == state.notes.get("planned"):
            planned = state.memory["planned"]
            new_class = (velocities > 0) & (planned == 0)  # however rare, it would otherwise never be stored
            if not new_class.any() and abs(velocities - planned).sum() <= _DRIFT * velocities.sum():
                return state
        quotas = quotas_of(velocities, self._capacity, self._keep.holders, self._keep.classes)
        plan = {
            "planned": velocities,
            "quotas": quotas,
            "class_weights": class_weights_of(velocities, quotas),
        }
        return state.but(memory=state.memory | plan).noting(planned=present)
