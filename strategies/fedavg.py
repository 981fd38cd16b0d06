"""The stages that train: on gold labels alone, then with pseudo labels too."""

from dataclasses import replace

from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Label
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Steps, ask, sample
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State
from fewfed.strategies.fes.centring import centred
from fewfed.strategies.fes.pacing import Pace

_FITTED_LOSS = 0.1
_PLATEAU_ROUNDS = 3


class Gold(Stage):
    """FedAvg on the gold labels."""

    name = "gold"

    def __init__(self, most_rounds: int, averaging: Averaging) -> None:
        super().__init__(most_rounds)
        self._averaging = averaging

    def gold_only(self, state: State) -> Arrays | None:
        return state.model

    def finished(self, state: State) -> bool:
        return super().finished(state) or not any(client.gold for client in state.clients.values())

    def round(self, state: State) -> Steps[State]:
        return (yield from self._averaging.step(state, self.name))


class WarmUp(Gold):
    """Gold labels alone, until their loss is low or has stopped falling.

    If labels are held out, a last round fits them too, so that this stage's model is the fair baseline. The
    state from before that round is handed on as the fork "unfitted". A run cut short here keeps its opening.
    """

    def begin(self, state: State) -> State:
        """An opening's head would not fit the tuned weights, and has seen the validation fold."""
        bare = state.with_head({})
        return bare.but(forks={"opening": state.bare()}) if bare.model.keys() < state.model.keys() else state

    def best(self, state: State) -> State:
        return state.but(model=state.forks.get("opening", state).model)

    def round(self, state: State) -> Steps[State]:
        if self._averaging.hold_out and (state.notes.get("level") or state.round + 1 >= self.most_rounds):
            fitted = yield from replace(self._averaging, hold_out=False).step(state, self.name)
            return fitted.but(done=True, forks={"unfitted": state.bare()})
        state = yield from super().round(state)
        if state.notes["loss"] is None:
            return state
        losses = [*state.notes.get("losses", []), state.notes["loss"]]
        earlier, recent = losses[:-_PLATEAU_ROUNDS], losses[-_PLATEAU_ROUNDS:]
        level = losses[-1] < _FITTED_LOSS or (bool(earlier) and min(recent) >= min(earlier))
        return state.noting(losses=losses, level=level).but(done=level and not self._averaging.hold_out)


class Pseudo(Stage):
    """FeS's round: sampled devices relabel their pools if the pace says so; then holders of labels train."""

    name = "pseudo"

    def __init__(self, most_rounds: int, averaging: Averaging, label: Label) -> None:
        super().__init__(most_rounds)
        self._averaging, self._label = averaging, label

    def begin(self, state: State) -> State:
        unfitted = state.forks.get("unfitted", state) if self._averaging.hold_out else state
        return state.but(model=unfitted.model, forks={})

    def round(self, state: State) -> Steps[State]:
        paced = state.notes.get("pace", self._label.pace)
        pace = Pace(*paced) if paced else Pace(1, self._averaging.devices, 0)
        if self._label.rule != "none" and state.round % pace.every == 0:
            if paced:
                percent = state.notes.get("percent", 0) + pace.percent
                state = state.noting(percent=min(self._label.most_percent, percent))
            state, labellers = yield from self._centre(state, pace.devices)
            replies = yield from ask(state, "label", labellers, {"percent": state.notes.get("percent")})
            state = state.accepting(replies)
        return (yield from self._averaging.step(state, self.name))

    def _centre(self, state: State, devices: int) -> Steps[tuple[State, list[str]]]:
        """Sample this round's labellers and, if the recipe says so, centre the model on their pools."""
        random = generator(self._averaging.seed, self.name, state.round, "label")
        labellers = sample([name for name, client in state.clients.items() if client.pool], devices, random)
        if self._label.centred and labellers:
            labelled_clients = sample(
                [name for name, client in state.clients.items() if client.gold], GOLD_DEVICES, random
            )
            # The first head is refined once more. Devices remember their pass, so it costs little.
            for _ in range(2 if state.round == 0 else 1):
                state = yield from centred(
                    state, labellers, labelled_clients, hold_out=self._averaging.hold_out
                )
        return state, labellers
