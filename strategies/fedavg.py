"""The stages that train on gold labels alone."""

from dataclasses import dataclass, replace

from fewfed.common.protocol.payload import Arrays
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, fork, note

_FITTED_LOSS = 0.1
_PLATEAU_ROUNDS = 3


class Gold(Stage):
    """FedAvg on the gold labels."""

    name, needs_gold = "gold", True

    def __init__(self, most_rounds: int, averaging: Averaging) -> None:
        self.most_rounds, self._averaging = most_rounds, averaging

    def gold_only(self, state: State) -> Arrays | None:
        return state.model

    def round(self, state: State) -> Steps[State]:
        return (yield from self._averaging.step(state, self.name))

    def estimate(self, device: Workload) -> Work:
        turns = device.turns(self.most_rounds, self._averaging.devices)
        sent = bool(device.gold) * turns * device.weights
        return Work(device.gold, 0, turns * device.gold * self._averaging.epochs, sent, sent)


@dataclass(frozen=True)
class _Progress:
    opening: State | None = fork()
    losses: list[float] = note([])
    plateau: bool = note(False, "level")


class WarmUp(Gold):
    """Gold labels alone, until their loss is low or has stopped falling.

    If labels are held out, a last round fits them too, so that this stage's model is the fair baseline. The
    model from before that round is handed on as `unfitted`. A run cut short here keeps its opening.
    """

    def begin(self, state: State) -> State:
        """An opening's head would not fit the tuned weights, and has seen the validation fold."""
        if not state.model.head:
            return state
        return state.with_head({}).but(unfitted=None).keeping(_Progress(state.bare()))

    def best(self, state: State) -> State:
        return state.but(model=(state.recall(_Progress).opening or state).model)

    def round(self, state: State) -> Steps[State]:
        progress, hold_out = state.recall(_Progress), self._averaging.hold_out
        if hold_out and (progress.plateau or state.round + 1 >= self.most_rounds):
            fitted = yield from replace(self._averaging, hold_out=False).step(state, self.name)
            return fitted.but(done=True, unfitted=state.model)
        state = yield from super().round(state)
        if (loss := state.figures.loss) is None:
            return state
        losses = [*progress.losses, loss]
        earlier, recent = losses[:-_PLATEAU_ROUNDS], losses[-_PLATEAU_ROUNDS:]
        plateau = loss < _FITTED_LOSS or (bool(earlier) and min(recent) >= min(earlier))
        return state.keeping(progress, losses=losses, plateau=plateau).but(done=plateau and not hold_out)
