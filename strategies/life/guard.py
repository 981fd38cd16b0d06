"""Tuning under the levels' heads, kept at a level only if held-out gold labels support it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fewfed.common.protocol.life import Compare, Gains
from fewfed.common.protocol.model import Parameters
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, fork, note
from fewfed.strategies.life.heads import Heads
from fewfed.strategies.life.stage import Levelled, Resting

_FEWEST_GOLD = 48  # among a level's judges: a quarter are held out, and under 12 cannot tell gain from luck
_FIRST_CHECK = 2  # rounds; each later check waits as long again as tuning has lasted
_PROMISE, _EVIDENCE = 0.5, 1.5  # standard errors: to go on tuning, and to keep the result
_SPREAD, _IMAGINED_LABELS = 0.3, 2  # of one label's gain, as assumed before any is seen


@dataclass(frozen=True)
class _Trial:
    student: State | None = fork()
    kept: list[int] = note([])


class Guarded(Stage):
    """`inner` tunes a copy of each level without the validation fold, under a head that has not seen it.

    Until a level's copy has ended clearly better, the run's model is the one that the stage before left.
    """

    name, needs_gold = "levels", True

    def __init__(self, inner: Levelled, heads: Heads) -> None:
        self._inner, self._heads, self.most_rounds = inner, heads, inner.most_rounds

    def begin(self, state: State) -> State:
        """Tuning that could not be judged is not tried."""
        depths = [level.depth for level in self._inner.trained_levels]
        gold = {at: sum(state.clients[name].gold for name in self._judges(state, at)) for at in depths}
        return state.keeping(Resting([at for at in depths if gold[at] < _FEWEST_GOLD]))

    def round(self, state: State) -> Steps[State]:
        assert state.unfitted is not None
        inner, trial, start = self._inner, state.recall(_Trial), state.unfitted
        student = yield from inner.round(state.but(model=trial.student.model if trial.student else start))
        state = student.but(model=state.model).keeping(trial, student=State(student.model))
        last = state.round >= self.most_rounds
        if not (last or (state.round >= _FIRST_CHECK and state.round.bit_count() == 1)):
            return state
        before, better = inner.models(start), []
        for depth in inner.tuned(state):
            request = Compare(before=before[depth])
            total = yield from ask_sum(inner.at(student, depth), request, self._judges(state, depth))
            gain, error = gain_of(total.sums, start["class_shares"])
            if gain > error * (_EVIDENCE if last else _PROMISE):
                better.append(depth)
        if last or not better:
            model = state.model
            for depth in better:
                model = inner.with_level(model, depth, inner.at(student, depth).model)
            state = yield from self._heads.listening(state.but(model=model))
            return state.but(done=True, unfitted=None).keeping(_Trial(kept=better))
        resting = [depth for depth in before if depth not in better]
        model = student.model.but(**inner.parameters({depth: before[depth] for depth in resting}))
        return state.keeping(Resting(resting)).keeping(trial, student=State(Parameters(model)))

    def finished(self, state: State) -> bool:
        if super().finished(state) or state.unfitted is None:
            return True
        return not self._inner.tuned(state if state.begun else self.begin(state))

    def _judges(self, state: State, depth: int) -> list[str]:
        """Labels are scarce, so every device that has some and can run the model takes part."""
        return [name for name, own in self.levels(state).items() if own >= depth and state.clients[name].gold]

    def levels(self, state: State) -> dict[str, int]:
        return self._inner.levels(state)

    def findings(self, state: State) -> dict[str, Any]:
        kept = state.recall(_Trial).kept
        return {"tuning_kept": bool(kept), "tuned_levels": kept} if state.round else {}

    def estimate(self, device: Workload) -> Work:
        work = self._inner.estimate(device)
        return replace(work, scored=work.scored + device.gold)


def gain_of(sums: Gains, shares: np.ndarray) -> tuple[float, float]:
    """The mean and its standard error, with the classes in the fleet's `shares` and not the judges' own.

    Those may hold little but one class, and would then applaud a model that predicts no other.
    A class of which they hold none could have gained or lost anything.
    """
    if not sums.counts.any():
        return 0.0, _SPREAD
    seen, counts = sums.counts > 0, np.maximum(sums.counts, 1)
    means = sums.sums / counts
    squares = max(0, sums.squares - means @ sums.sums) + _IMAGINED_LABELS * _SPREAD**2
    variance = squares / (sums.counts.sum() - seen.sum() + _IMAGINED_LABELS)
    return float(shares @ means), float(shares**2 @ np.where(seen, variance / counts, 1)) ** 0.5
