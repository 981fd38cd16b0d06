"""Tuning under a head that is already good, kept only if held-out gold labels support it."""

from dataclasses import replace
from typing import Any

from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Steps, ask, sample
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State
from fewfed.strategies.core.validation import held_out_gain

_FEWEST_HELD_OUT = 8
_FEWEST_GOLD = 4 * _FEWEST_HELD_OUT  # a quarter are held out
_EVIDENCE = 2.5  # standard errors; a wrong adoption costs more than a missed gain


class Teaching(Stage):
    """The head labels the pools once, and stays in place while a copy of the encoder is tuned under it.

    The student learns without the validation fold and is compared, label by label, with a teacher that has
    not seen it either. It is dropped as soon as it is no better. If it ends clearly better, it fits every
    gold label and is adopted. Until then the run's model is the head that the stage before left.
    """

    name = "teaching"

    def __init__(self, most_rounds: int, averaging: Averaging) -> None:
        super().__init__(most_rounds)
        self._averaging = averaging

    def finished(self, state: State) -> bool:
        return super().finished(state) or sum(client.gold for client in state.clients.values()) < _FEWEST_GOLD

    def round(self, state: State) -> Steps[State]:
        student = state.forks.get("student") or (yield from self._enrol(state))
        student = yield from replace(self._averaging, hold_out=True).step(student, self.name)
        gain = yield from held_out_gain(student)
        state = state.but(round=state.round + 1, forks={"student": student}).noting(
            loss=student.notes["loss"]
        )
        if gain is None or gain.count < _FEWEST_HELD_OUT or gain.mean <= 0:
            return state.but(done=True, forks={})
        if state.round < self.most_rounds or gain.mean < _EVIDENCE * gain.error:
            return state
        student = yield from self._averaging.step(student, self.name)
        return state.but(model=student.model, forks={}).noting(kept=True)

    def findings(self, state: State) -> dict[str, Any]:
        return {"tuning_kept": state.notes.get("kept", False) if state.round else None}

    def _enrol(self, state: State) -> Steps[State]:
        """Devices still hold their outputs under the pretrained weights, so this costs them no pass."""
        teacher = state.bare().but(model=state.forks.get("unfitted", state).model)
        pooled = [name for name, client in state.clients.items() if client.pool]
        labellers = sample(pooled, GOLD_DEVICES, generator(self._averaging.seed, self.name, "label"))
        labelled_clients = [name for name, client in state.clients.items() if client.gold]
        replies = yield from ask(teacher, "teach", {*labellers, *labelled_clients}, {"pools": labellers})
        return teacher.accepting(replies)
