"""LIFE on streams. Each level has an ODE server of its own, since its gradients fit no other level."""

from dataclasses import dataclass
from typing import Any

from fewfed.common.protocol.model import Parameters
from fewfed.strategies.core.exchange import Steps, ask_each
from fewfed.strategies.core.merge import Merged
from fewfed.strategies.core.stage import Work, Workload
from fewfed.strategies.core.state import ClientInfo, State, forks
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
        state, deepest = (yield from super().round(state)), self._levels[0].depth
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
            if self._centre and depth == self._levels[0].depth:
                own = yield from centred(own, names, names)
            queries.append(self._streaming.training(own, names, self._averaging))
            state = self._rejoined(state, depth, own)
        answers, merged = (yield from ask_each(queries, self._enough)), []
        for (depth, names), query, each in zip(trainers.items(), queries, answers, strict=True):
            state = self._rejoined(state, depth, self._streaming.heard(self._own(state, depth), names, each))
            merged.append(Merged.of_each(query, each, self._averaging.merge))
        return self._trained(state, trainers, merged)

    def _own(self, state: State, depth: int) -> State:
        """One level, as if it were the whole federation."""
        clients = {name: state.clients[name] for name in self._members(state, depth)}
        level = self._at(state, depth)
        kept = state.recall(_Servers).states.get(str(depth), State(Parameters()))
        return kept.but(model=level.model, ref=level.ref, clients=clients, round=state.round, pods=state.pods)

    def _rejoined(self, state: State, depth: int, own: State) -> State:
        kept = State(Parameters()).keeping(own.recall(Reports))
        states = state.recall(_Servers).states | {str(depth): kept}
        if depth == self._levels[0].depth:
            state = state.with_head(own.model.head)
        return state.but(clients=state.clients | own.clients).keeping(_Servers(states))
