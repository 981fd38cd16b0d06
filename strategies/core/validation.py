"""Scores on gold labels that training leaves out, computed where they lie, and early stopping on them."""

import math
from dataclasses import dataclass, replace

from fewfed.common.protocol.payload import Arrays
from fewfed.common.protocol.validation import Score
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, fork, note


@dataclass(frozen=True)
class MeanScore:
    mean: float
    error: float  # standard
    count: float


def held_out_score(state: State) -> Steps[MeanScore | None]:
    """The mean probability of the right class. Accuracy itself would move in steps of several points."""
    return _mean(state, Score(measure="probability"))


def held_out_gain(state: State) -> Steps[MeanScore | None]:
    """How much lower the Brier score is than the teacher's, which mere confidence cannot achieve."""
    return _mean(state, Score(measure="gain"))


def _mean(state: State, request: Score) -> Steps[MeanScore | None]:
    """None where fewer than two labels are held out."""
    sums = (yield from ask_sum(state, request, state.having("gold"))).sums
    if (count := sums.count) < 2:
        return None
    variance = max(0, sums.squares - sums.sum**2 / count) / (count - 1)
    return MeanScore(sums.sum / count, math.sqrt(variance / count), count)


@dataclass(frozen=True)
class _Record:
    best: State | None = fork()
    best_score: float = note(0.0)
    worse: bool = note(False)  # the latest model is clearly so
    stalled: bool | None = note()  # None before the first score


class EarlyStopping(Stage):
    """Runs `inner`, which holds labels out, until its score stalls. The last round fits every gold label.

    So few labels make the best score partly luck. An earlier model is restored only if it beat the latest by
    a standard error.
    """

    def __init__(self, inner: Stage, refit: Stage, patience: int) -> None:
        self.name, self.most_rounds = inner.name, inner.most_rounds + 1
        self._inner, self._refit, self._patience = inner, refit, patience

    def estimate(self, device: Workload) -> Work:
        return self._refit.estimate(device)

    def begin(self, state: State) -> State:
        return self._inner.begin(state)

    def finished(self, state: State) -> bool:
        return state.done or self._refit.finished(state)

    def gold_only(self, state: State) -> Arrays | None:
        return self._inner.gold_only(state)

    def best(self, state: State) -> State:
        record = state.recall(_Record)
        if not (record.best and record.worse):
            return state
        return state.but(model=record.best.model, clients=state.clients | record.best.clients)

    def round(self, state: State) -> Steps[State]:
        record = state.recall(_Record)
        if record.stalled or self._inner.finished(state):
            best = self.best(state).reporting(trial=None, held_out_score=None)
            refitted = yield from self._refit.round(best)
            return refitted.keeping(record, best=None).but(done=True, unfitted=None)
        if record.stalled is None:
            state = yield from self._judged(state)
        after = yield from self._inner.round(state)
        return after if after.round == state.round else (yield from self._judged(after))

    def _judged(self, state: State) -> Steps[State]:
        score, record = (yield from held_out_score(state)), state.recall(_Record)
        if score is None:
            return state.keeping(record, stalled=False)
        best = record.best
        if best is None or score.mean > record.best_score:
            record = replace(record, best=(best := state.bare()), best_score=score.mean)
        worse = score.mean < record.best_score - score.error
        stalled = state.round - best.round >= self._patience
        return state.keeping(record, worse=worse, stalled=stalled).reporting(held_out_score=score.mean)
