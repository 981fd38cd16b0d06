"""Tuning under a head that is already good, kept only if held-out gold labels support it."""

from dataclasses import dataclass, replace
from typing import Any

from fewfed.common.protocol.auto import Teach
from fewfed.common.seeds import generator
from fewfed.strategies.auto.familiar import surveyed
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Steps, ask_sum, sample
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, fork, note
from fewfed.strategies.core.validation import held_out_gain

_FEWEST_HELD_OUT = 8
_FEWEST_GOLD = 4 * _FEWEST_HELD_OUT  # a quarter are held out
_EVIDENCE = 2.5  # standard errors; a wrong adoption costs more than a missed gain


@dataclass(frozen=True)
class _Tuning:
    student: State | None = fork()
    kept: bool = note(False)


class Teaching(Stage):
    """The head labels the pools once, and stays in place while a copy of the encoder is tuned under it.

    The student learns without the validation fold and is compared, label by label, with a teacher that has
    not seen it either. It is dropped as soon as it is no better. If it ends clearly better, it fits every
    gold label and is adopted. Until then the run's model is the head that the stage before left.
    """

    name = "teaching"

    def __init__(self, most_rounds: int, averaging: Averaging) -> None:
        self.most_rounds, self._averaging = most_rounds, averaging

    def finished(self, state: State) -> bool:
        return super().finished(state) or sum(client.gold for client in state.clients.values()) < _FEWEST_GOLD

    def round(self, state: State) -> Steps[State]:
        student = state.recall(_Tuning).student or (yield from self._enrol(state))
        student = yield from replace(self._averaging, hold_out=True).step(student, self.name)
        gain = yield from held_out_gain(student)
        state = state.but(round=state.round + 1, unfitted=None).reporting(loss=student.figures.loss)
        if gain is None or gain.count < _FEWEST_HELD_OUT or gain.mean <= 0:
            return state.but(done=True)
        if state.round < self.most_rounds or gain.mean < _EVIDENCE * gain.error:
            return state.keeping(_Tuning(student))
        student = yield from self._averaging.step(student, self.name)
        state = yield from surveyed(state.but(model=student.model), state.clients)  # its features are new
        return state.keeping(_Tuning(kept=True))

    def findings(self, state: State) -> dict[str, Any]:
        return {"tuning_kept": state.recall(_Tuning).kept if state.round else None}

    def estimate(self, device: Workload) -> Work:
        turns = device.turns(self.most_rounds, self._averaging.devices)
        labelled, sent = device.gold + min(device.kept, device.recipe.label.count), turns * device.weights
        trained = turns * labelled * self._averaging.epochs * device.passes
        return Work(device.gold + device.pool, 0, trained, sent, 3 * sent)

    def _enrol(self, state: State) -> Steps[State]:
        """Devices still hold their outputs under the pretrained weights, so this costs them no pass."""
        teacher = state.bare().but(model=state.unfitted or state.model)
        random = generator(self._averaging.seed, self.name, "label")
        labellers = sample(state.having("pool"), GOLD_DEVICES, random, state.pods)
        total = yield from ask_sum(teacher, Teach(pools=labellers), {*labellers, *state.having("gold")})
        return teacher.accepting(total.senders)
