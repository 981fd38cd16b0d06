"""FeS's curriculum: how fast pseudo labels are added, and the search for that pace by AUG-E."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from fewfed.strategies.core.exchange import Steps
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import State
from fewfed.strategies.core.validation import held_out_score


class Pace(NamedTuple):
    """The paper's <f, n, k>."""

    every: int  # rounds between labellings
    devices: int  # that label each time
    percent: int  # of the pool added each time


def aug_e(gain: float, pace: Pace, inference_s: float, training_s: float) -> float:
    """Accuracy gained per unit of cost, with eta = 100 and theta = 1."""
    return 100 * gain / (inference_s * pace.devices / pace.every + training_s * pace.percent)


@dataclass(frozen=True)
class Search:
    candidates: Sequence[Pace]
    heats: Sequence[tuple[int, int]]  # in turn: the rounds that each trial has then run, and how many go on
    shortlist: int
    training_cost: float = 2  # per batch, where inference costs 1

    @classmethod
    def published(cls, training_cost: float) -> "Search":
        return cls([Pace(*pace) for pace in product([1, 2, 4], repeat=3)], [(5, 1)], 8, training_cost)

    @classmethod
    def quick(cls, around: Pace, training_cost: float) -> "Search":
        """Four neighbours of a good pace. All get one round, and the best two get two more."""
        every, devices, percent = around
        neighbours = [
            Pace(2 * every, devices, 2 * percent),
            Pace(every, max(1, devices // 2), percent),
            Pace(every, devices, 2 * percent),
            Pace(every, devices, max(1, percent // 2)),
        ]
        return cls(list(dict.fromkeys([around, *neighbours])), [(1, 2), (3, 1)], 2, training_cost)

    @property
    def window(self) -> int:
        return self.heats[-1][0]

    def ranked(self, gains: Sequence[tuple[Pace, float]]) -> list[Pace]:
        """Best first. A loss is ranked by its size, since dividing it by cost would favour the dearest."""

        def merit(entry: tuple[Pace, float]) -> float:
            pace, gain = entry
            return aug_e(gain, pace, 1, self.training_cost) if gain > 0 else gain

        return [pace for pace, _ in sorted(gains, key=merit, reverse=True)]


class PaceSearch(Stage):
    """Runs `inner`, which reads the note `pace`, on copies of the state, and goes on from the best copy.

    A trial's round is metered like any other but leaves `State.round` alone. Once a window of ordinary rounds
    gains nothing, the search is repeated on the shortlist.
    """

    def __init__(self, inner: Stage, search: Search) -> None:
        super().__init__(inner.most_rounds)
        self.name, self._inner, self._search = inner.name, inner, search

    def begin(self, state: State) -> State:
        return self._inner.begin(state)

    def round(self, state: State) -> Steps[State]:
        if "window" not in state.notes:
            state = yield from self._open_window(state, self._search.candidates)
        if state.notes.get("waiting"):
            return (yield from self._trial_round(state))
        state = yield from self._inner.round(state.noting(trial=None))
        if state.round - state.notes["window"] >= self._search.window:
            state = yield from self._open_window(state, state.notes.get("shortlist", []))
        return state

    def _open_window(self, state: State, candidates: Sequence[Pace]) -> Steps[State]:
        score = yield from held_out_score(state)
        stalled = score is not None and score.mean <= state.notes.get("baseline", 1)
        fits = state.round + self._search.window <= self.most_rounds
        state = state.noting(window=state.round, baseline=score.mean if score else 1)
        return state.noting(waiting=list(candidates), heat=0, gains=[]) if stalled and fits else state

    def _trial_round(self, state: State) -> Steps[State]:
        first, *others = state.notes["waiting"]
        pace, (length, survivors) = Pace(*first), self._search.heats[state.notes["heat"]]
        trial = state.forks.get(str(pace)) or state.bare().noting(pace=pace)
        trial = yield from self._inner.round(trial)
        state = state.but(forks=state.forks | {str(pace): trial}).noting(trial=pace, loss=trial.notes["loss"])
        if trial.round - state.round < length:
            return state

        score = yield from held_out_score(trial)
        gains = [(Pace(*earlier), gain) for earlier, gain in state.notes["gains"]]
        gains.append((pace, score.mean - state.notes["baseline"] if score else -1))
        ranked = self._search.ranked(gains)
        state = _without(state, ranked[survivors:]).noting(waiting=others, gains=gains)
        if others:
            return state
        state = state.noting(shortlist=state.notes.get("shortlist", ranked[: self._search.shortlist]))
        if state.notes["heat"] + 1 < len(self._search.heats):
            return state.noting(waiting=ranked[:survivors], heat=state.notes["heat"] + 1, gains=[])
        winner = state.forks[str(ranked[0])]
        adopted = _without(state, ranked).but(
            model=winner.model,
            memory=winner.memory,
            clients=state.clients | winner.clients,
            round=winner.round,
        )
        baseline = state.notes["baseline"] + dict(gains)[ranked[0]]
        return adopted.noting(
            pace=ranked[0], percent=winner.notes.get("percent", 0), window=winner.round, baseline=baseline
        )


def _without(state: State, paces: Sequence[Pace]) -> State:
    dropped = set(map(str, paces))
    return state.but(forks={name: fork for name, fork in state.forks.items() if name not in dropped})
