"""LIFE on streams. Each level has an ODE server of its own, since its gradients fit no other level."""

from dataclasses import replace
from typing import Any

from fewfed.common.protocol.payload import HEAD, LEVEL, Arrays
from fewfed.strategies.core.exchange import Replies, Steps
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fes.centring import centred
from fewfed.strategies.fes.heads import Closing
from fewfed.strategies.life.life import Life
from fewfed.strategies.life.stage import Trained
from fewfed.strategies.ode.streaming import Streaming


class Streamed(Life):
    """With `centre`, the deepest level is also corrected as in FeS, on what its devices have in store."""

    def __init__(self, *arguments: Any, streaming: Streaming, centre: bool) -> None:
        super().__init__(*arguments)
        self._streaming, self._centre = streaming, centre

    def round(self, state: State) -> Steps[State]:
        state, deepest = (yield from super().round(state)), self._levels[0].depth
        if self._centre and state.round == self.most_rounds:
            closing = Closing(self._averaging.seed, self._averaging.devices, brief=True)
            steps = _at_level(closing.round(self._own(state, deepest)), deepest)
            state = self._rejoined(state, deepest, (yield from steps))
        return state

    def _can_train(self, client: ClientInfo) -> bool:
        return bool(client.gold or client.pool)

    def _train(self, state: State) -> Steps[tuple[State, Trained]]:
        asked, arrays = self._sampled(state), dict[str, Arrays]()
        names = {
            depth: [name for name in asked if state.notes["places"][name] == depth]
            for depth in self._models(state)
        }
        for depth, trainers in names.items():
            own = yield from _at_level(self._streaming.welcomed(self._own(state, depth)), depth)
            if self._centre and depth == self._levels[0].depth:
                own = yield from _at_level(centred(own, trainers, trainers), depth)
            shared, personal = self._streaming.news(own, trainers)
            arrays |= {name: own.model | shared | personal.get(name, {}) for name in trainers}
            state = self._rejoined(state, depth, own)
        replies = yield from self._ask(state, "rehearse", arrays, "weights", **self._streaming.fields(state))
        for depth, trainers in names.items():
            answers = {name: replies[name] for name in trainers if name in replies}
            state = self._rejoined(
                state, depth, self._streaming.heard(self._own(state, depth), trainers, answers)
            )
        return self._trained(state, asked, replies)

    def _own(self, state: State, depth: int) -> State:
        """One level, as if it were the whole federation."""
        clients = {name: state.clients[name] for name in self._members(state, depth)}
        kept = state.forks.get(f"{LEVEL}{depth}", State({}))
        return kept.but(model=self._model_at(state, depth), clients=clients, round=state.round)

    def _rejoined(self, state: State, depth: int, own: State) -> State:
        kept = {f"{LEVEL}{depth}": State({}, notes=own.notes, memory=own.memory)}
        if depth == self._levels[0].depth:
            state = state.with_head({name: own.model[name] for name in HEAD if name in own.model})
        return state.but(clients=state.clients | own.clients, forks=state.forks | kept)


def _at_level(steps: Steps[State], depth: int) -> Steps[State]:
    """The same exchanges, each naming the level."""
    replies: Replies | None = None
    while True:
        try:
            exchange = next(steps) if replies is None else steps.send(replies)
        except StopIteration as end:
            return end.value
        replies = yield replace(
            exchange, personal_fields={name: {"level": depth} for name in exchange.snapshots}
        )
