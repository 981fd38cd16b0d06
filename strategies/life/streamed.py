"""LIFE on streams. Each level has an ODE server of its own, since its gradients fit no other level."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fewfed.common.protocol.model import NONE, Parameters
from fewfed.common.protocol.ode import StreamReport
from fewfed.strategies.core.exchange import Query, Steps, Total, ask_each, ask_sums
from fewfed.strategies.core.merge import Merged
from fewfed.strategies.core.stage import Work, Workload
from fewfed.strategies.core.state import ClientInfo, State, arrays, forks
from fewfed.strategies.fes.centring import Closing, centred
from fewfed.strategies.life.life import Life
from fewfed.strategies.life.stage import Trained
from fewfed.strategies.ode.streaming import Reports, Streaming


@dataclass(frozen=True)
class _Servers:
    states: dict[str, State] = forks("level.*")  # each with only its level's `Reports`


class Streamed(Life):
    """With `centre`, the deepest level is also corrected as in FeS, on what its devices have in store."""

    def __init__(self, *arguments: Any, streaming: Streaming, centre: bool) -> None:
        super().__init__(*arguments)
        self._streaming, self._centre = streaming, centre

    def round(self, state: State) -> Steps[State]:
        state, deepest = (yield from super().round(state)), self.trained_levels[0].depth
        if self._centre and state.round == self.most_rounds:
            closing = Closing(self._averaging.seed, self._averaging.devices, brief=True)
            state = self._rejoined(state, deepest, (yield from closing.round(self._own(state, deepest))))
        return state

    def estimate(self, device: Workload) -> Work:
        return self._streaming.estimate(device, self._averaging)

    def _can_train(self, client: ClientInfo) -> bool:
        return bool(client.gold or client.pool)

    def _train(self, state: State) -> Steps[tuple[State, Trained]]:
        trainers, queries = self._sampled(state), []
        for depth, names in trainers.items():
            own = yield from self._streaming.welcomed(self._own(state, depth))
            if self._centre and depth == self.trained_levels[0].depth:
                own = yield from centred(own, names, names)
            queries.append(self._training(own.but(unfitted=state.unfitted), names))
            state = self._rejoined(state, depth, own)
        answers, merged = (yield from ask_each(queries, self._enough)), []
        for (depth, names), query, each in zip(trainers.items(), queries, answers, strict=True):
            state = self._rejoined(state, depth, self._streaming.heard(self._own(state, depth), names, each))
            merged.append(Merged.of_each(query, each, self._averaging.merge))
        return self._trained(state, trainers, merged)

    def _training(self, level: State, names: list[str], direction: np.ndarray = NONE) -> Query:
        query = self._streaming.training(level, names, self._averaging, direction)
        shares = self._shares(level)
        personal = {name: own.but(class_shares=shares) for name, own in query.personal.items()}
        return replace(query, request=query.request.but(class_shares=shares), personal=personal)

    def _own(self, state: State, depth: int) -> State:
        """One level, as if it were the whole federation."""
        clients = {name: state.clients[name] for name in self.members(state, depth)}
        level = self.at(state, depth)
        kept = state.recall(_Servers).states.get(str(depth), State(Parameters()))
        return kept.but(model=level.model, ref=level.ref, clients=clients, round=state.round, pods=state.pods)

    def _rejoined(self, state: State, depth: int, own: State) -> State:
        kept = State(Parameters()).keeping(own.recall(Reports))
        states = state.recall(_Servers).states | {str(depth): kept}
        if depth == self.trained_levels[0].depth:
            state = state.with_head(own.model.head)
        return state.but(clients=state.clients | own.clients).keeping(_Servers(states))


@dataclass(frozen=True)
class _Directions:
    directions: dict[str, np.ndarray] = arrays("direction.*")  # by depth


class Summed(Streamed):
    """The same from sums alone, which masks can hide.

    A level's direction is the total of its latest gradients, and whole pods lead. There is no storage plan,
    since that needs each device's own velocities.
    """

    def _train(self, state: State) -> Steps[tuple[State, Trained]]:
        trainers, clock = self._sampled(state), self._streaming.lead + state.round
        if not state.round:  # for a first direction
            report = StreamReport(clock=clock, summed=True)
            asked = [Query.of(self.at(state, depth), report, names) for depth, names in trainers.items()]
            state = _directed(state, trainers, (yield from ask_sums(asked)))
        directions, queries = state.recall(_Directions).directions, []
        for depth, names in trainers.items():
            query = self._training(self.at(state, depth), names, directions.get(str(depth), NONE))
            queries.append(replace(query, request=query.request.but(summed=True)))
        totals = yield from ask_sums(queries, self._enough)
        merged = list(map(Merged.of_total, queries, totals))
        return self._trained(_directed(state, trainers, totals), trainers, merged)

    def _lead(
        self, state: State, candidates: list[str], seats: int, upper: int, lower: int, **more: Any
    ) -> Steps[tuple[State, list[str]]]:
        teacher, request = self._lesson(state, upper, lower, **more)
        elected = set(candidates[:seats])
        leaders = elected.union(*(pod for pod in state.pods if elected.intersection(pod)))
        [total] = yield from ask_sums([query := Query.of(teacher, request, leaders)])
        merged = Merged.of_total(query, total)
        taught = {lower: merged.model.weights} if merged.count else {}
        return self._with(state.accepting(total.senders), taught), sorted(merged.trainers)


def _directed(state: State, depths: Iterable[int], totals: Sequence[Total[Any]]) -> State:
    """With no new arrivals, a level's last direction stands."""
    directions = state.recall(_Directions).directions
    for depth, total in zip(depths, totals, strict=True):
        state = state.accepting(total.senders)
        if total.sums.gradient.any():
            directions[str(depth)] = (total.sums.gradient / len(total.senders)).astype(np.float32)
    return state.keeping(_Directions(directions))
