"""ODE's server: rounds on devices' buffers, the global gradient that they value by, and the storage plan."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from fewfed.common.protocol.model import NONE
from fewfed.common.protocol.ode import ExactGradient, StreamReport, StreamRequest, StreamTrain
from fewfed.common.recipe.schema import Keep, Label
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.exchange import Each, Query, Steps, ask_each, ask_sum, sample
from fewfed.strategies.core.merge import Merged, weighted_mean
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, array, arrays, note

_DRIFT = 0.1  # of all arrivals, at which the plan is renewed
_MISSES = 2  # in a row, after which a device is taken to have left
_EXACT_DEVICES = 10


@dataclass(frozen=True)
class Reports:
    """What each device last said of its arrivals, and what follows from that."""

    misses: dict[str, int] = note({})
    velocities: dict[str, np.ndarray] = arrays("velocities.*")
    gradients: dict[str, np.ndarray] = arrays("gradient.*")
    direction: np.ndarray = array()
    planned: list[str] = note([])  # the devices of the plan, in the order of the next two's rows
    planned_velocities: np.ndarray = array("planned")
    quotas: np.ndarray = array()
    class_weights: np.ndarray = array()


@dataclass
class Streaming(Stage):
    """It plans by each device's own velocities, so it cannot work from sums."""

    name = "stream"

    most_rounds: int = field()  # with no default, unlike a plain stage's
    averaging: Averaging
    keep: Keep
    capacity: int
    lead: int = 1  # rounds that streams run before training starts, so that there are velocities to plan by
    label: Label = field(default_factory=Label)

    def round(self, state: State) -> Steps[State]:
        state, averaging = (yield from self.welcomed(state)), self.averaging
        random = generator(averaging.seed, self.name, state.round)
        trainers = sample(state.clients, averaging.devices + averaging.extra, random)
        direction = (yield from self._exact_direction(state)) if self.keep.gradient == "exact" else NONE
        query = self.training(state, trainers, averaging, direction)
        [each] = yield from ask_each([query], averaging.devices)
        state = averaging.stepped(state, Merged.of_each(query, each, averaging.merge))
        return self.heard(state, trainers, each).but(round=state.round + 1)

    def estimate(self, device: Workload, averaging: Averaging | None = None) -> Work:
        averaging, rounds, rows = averaging or self.averaging, self.most_rounds, device.gold + device.pool
        turns, held = device.turns(rounds, averaging.devices), min(rows, self.capacity or rows)
        arrivals = rows * rounds / (device.recipe.stream.period or rounds or 1)
        valuing = self.keep.rule == "valuable"
        blind = self.keep.rule in ("reservoir", "fifo", "all") and not device.pool
        trained = valuing * arrivals + turns * held * averaging.epochs * device.passes
        sent = (1 + valuing) * (turns + 1) * device.weights
        return Work(rows, 0 if blind else arrivals + turns * held, trained, sent, sent)

    def welcomed(self, state: State) -> Steps[State]:
        """Hear from devices that are new, and tell them what follows from that."""
        request, known = StreamReport(clock=self.lead + state.round), state.recall(Reports).misses
        if newcomers := [name for name in state.clients if name not in known]:
            [each] = yield from ask_each([Query.of(state, request, newcomers)])
            state = self.heard(state, newcomers, each)
            if self.keep.plan or self.keep.rule == "valuable":
                [each] = yield from ask_each([_informing(state, request, newcomers)])
                state = state.accepting(each.senders)
        return state

    def training(
        self, state: State, trainers: list[str], averaging: Averaging, direction: np.ndarray = NONE
    ) -> Query:
        """Under a pace, a round uses only a share of the pseudo labels."""
        request = averaging.request(StreamTrain, state, clock=self.lead + state.round, direction=direction)
        if self.label.pace:
            every, _, step = self.label.pace
            request = request.but(percent=min(self.label.most_percent, step * (state.round // every + 1)))
        return _informing(state, request, trainers)

    def heard(self, state: State, asked: Iterable[str], each: Each) -> State:
        """With no new arrivals, a device's last gradient stands."""
        known = state.recall(Reports)
        missed = {name: 0 if name in each.senders else known.misses.get(name, 0) + 1 for name in asked}
        misses = known.misses | missed
        velocities, gradients = dict(known.velocities), dict(known.gradients)
        for name, reply in each.replies.items():
            velocities[name] = reply.velocities
            gradients |= {name: reply.gradient} if reply.gradient.any() else {}
        present = [name for name in sorted(misses) if misses[name] < _MISSES and name in velocities]
        known = replace(known, misses=misses, velocities=velocities, gradients=gradients)
        speeds = {name: velocities[name].sum() for name in present if name in gradients}
        if sum(speeds.values()):
            direction = weighted_mean([gradients[name] for name in speeds], [*speeds.values()])
            known = replace(known, direction=direction)
        known = self._planned(known, present) if self.keep.plan and present else known
        return state.accepting(each.senders).keeping(known)

    def _exact_direction(self, state: State) -> Steps[np.ndarray]:
        random = generator(self.averaging.seed, self.name, state.round, "exact")
        asked = sample(state.clients, _EXACT_DEVICES, random, state.pods)
        sums = (yield from ask_sum(state, ExactGradient(), asked)).sums
        return (sums.gradient / sums.count).astype(np.float32) if sums.count else NONE

    def _planned(self, known: Reports, present: list[str]) -> Reports:
        velocities, planned = np.stack([known.velocities[name] for name in present]), known.planned_velocities
        if present == known.planned:
            new_class = (velocities > 0) & (planned == 0)  # however rare, it would otherwise never be stored
            if not new_class.any() and abs(velocities - planned).sum() <= _DRIFT * velocities.sum():
                return known
        quotas = quotas_of(velocities, self.capacity, self.keep.holders, self.keep.classes)
        known = replace(known, planned=present, planned_velocities=velocities, quotas=quotas)
        return replace(known, class_weights=class_weights_of(velocities, quotas))


def _informing(state: State, request: StreamRequest, names: list[str]) -> Query:
    """A device that the plan gives nothing, since it has seen nothing yet, stores what it likes."""
    known = state.recall(Reports)
    direction = request.direction if request.direction.size else known.direction
    request = request.but(direction=direction, class_weights=known.class_weights)
    quotas = zip(known.planned, known.quotas, strict=True)
    personal = {name: request.but(quotas=own) for name, own in quotas if name in names and own.any()}
    return Query.of(state, request, names, personal)


def quotas_of(velocities: np.ndarray, capacity: int, holders: int, most_classes: int) -> np.ndarray:
    """[devices, classes], from arrivals per round of the same shape.

    Rarest first, each class goes to the `holders` devices that see it fastest. Devices with room for more
    classes then take their own fastest. A device's capacity is split evenly, with the rest to its fastest.
    """
    room, seen = min(most_classes, capacity), velocities > 0
    assigned = np.zeros_like(seen)
    for label in np.argsort(seen.sum(axis=0), kind="stable"):
        fastest = np.argsort(-velocities[:, label], kind="stable")
        able = fastest[seen[fastest, label] & (assigned[fastest].sum(axis=1) < room)]
        assigned[able[:holders], label] = True
    quotas = np.zeros(velocities.shape, np.int64)
    for device, own in enumerate(np.argsort(-velocities, axis=1, kind="stable")):
        spare = own[seen[device, own] & ~assigned[device, own]]
        assigned[device, spare[: room - assigned[device].sum()]] = True
        if len(labels := own[assigned[device, own]]):
            each, rest = divmod(capacity, len(labels))
            quotas[device, labels] = each + (np.arange(len(labels)) < rest)
    return quotas


def class_weights_of(velocities: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """The paper's gamma: a class's share of arrivals over its share of storage; 0 if nobody stores it."""
    arriving, stored = velocities.sum(axis=0) * quotas.sum(), quotas.sum(axis=0) * velocities.sum()
    return np.divide(arriving, stored, out=np.zeros(len(stored)), where=stored > 0)
