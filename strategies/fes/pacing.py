"""FeS's rounds with pseudo labels, the pace at which those are added, and the search for it by AUG-E."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from fewfed.common.protocol.fes import PseudoLabel
from fewfed.common.recipe.schema import Label
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Steps, ask_sum, sample
from fewfed.strategies.core.merge import Momentum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, forks, note
from fewfed.strategies.core.validation import held_out_score
from fewfed.strategies.fes.centring import centred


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


@dataclass(frozen=True)
class Curriculum:
    pace: Sequence[int] | None = note()  # in place of the recipe's
    percent: int = note(0)  # of a pool, that was last labelled


@dataclass(frozen=True)
class _Trials:
    window: int | None = note()  # the round in which it opened
    baseline: float = note(1)  # the score then
    waiting: Sequence[Sequence[int]] = note(())  # paces yet to run in this heat
    heat: int = note(0)
    gains: Sequence[tuple[Sequence[int], float]] = note(())
    shortlist: Sequence[Sequence[int]] = note(())
    states: dict[str, State] = forks("Pace*")  # by `_key`


class PaceSearch(Stage):
    """Runs `inner`, which follows the `Curriculum`, on copies of the state, and goes on from the best copy.

    A trial's round is metered like any other but leaves `State.round` alone. Once a window of ordinary rounds
    gains nothing, the search is repeated on the shortlist.
    """

    def __init__(self, inner: Stage, search: Search) -> None:
        self.name, self.most_rounds, self._inner, self._search = inner.name, inner.most_rounds, inner, search

    def begin(self, state: State) -> State:
        return self._inner.begin(state)

    def estimate(self, device: Workload) -> Work:
        return self._inner.estimate(device)

    def round(self, state: State) -> Steps[State]:
        if state.recall(_Trials).window is None:
            state = yield from self._open_window(state, self._search.candidates)
        if (trials := state.recall(_Trials)).waiting:
            return (yield from self._trial_round(state, trials))
        state = yield from self._inner.round(state.reporting(trial=None))
        if state.round - (trials.window or 0) >= self._search.window:
            state = yield from self._open_window(state, trials.shortlist)
        return state

    def _open_window(self, state: State, candidates: Sequence[Sequence[int]]) -> Steps[State]:
        score, trials = (yield from held_out_score(state)), state.recall(_Trials)
        stalled = score is not None and score.mean <= trials.baseline
        if stalled and state.round + self._search.window <= self.most_rounds:
            trials = replace(trials, waiting=list(candidates), heat=0, gains=[])
        return state.keeping(trials, window=state.round, baseline=score.mean if score else 1)

    def _trial_round(self, state: State, trials: _Trials) -> Steps[State]:
        first, *others = trials.waiting
        pace, (length, survivors) = Pace(*first), self._search.heats[trials.heat]
        trial = trials.states.get(_key(pace)) or state.bare().keeping(state.recall(Curriculum), pace=pace)
        trial = yield from self._inner.round(trial)
        states = trials.states | {_key(pace): trial}
        state = state.reporting(trial=pace, loss=trial.figures.loss)
        if trial.round - state.round < length:
            return state.keeping(trials, states=states)

        score = yield from held_out_score(trial)
        gains = [(Pace(*earlier), gain) for earlier, gain in trials.gains]
        gains.append((pace, score.mean - trials.baseline if score else -1))
        ranked = self._search.ranked(gains)
        kept = {key: states[key] for key in states if key not in map(_key, ranked[survivors:])}
        trials = replace(trials, states=kept, waiting=others, gains=gains)
        if others:
            return state.keeping(trials)
        trials = replace(trials, shortlist=trials.shortlist or ranked[: self._search.shortlist])
        if trials.heat + 1 < len(self._search.heats):
            return state.keeping(trials, waiting=ranked[:survivors], heat=trials.heat + 1, gains=[])
        winner, baseline = states[_key(ranked[0])], trials.baseline + dict(gains)[ranked[0]]
        adopted = state.but(model=winner.model, clients=state.clients | winner.clients, round=winner.round)
        adopted = adopted.keeping(winner.recall(Momentum)).keeping(winner.recall(Curriculum))
        return adopted.keeping(trials, states={}, window=winner.round, baseline=baseline)


def _key(pace: Pace) -> str:
    return str(pace).removeprefix("Pace")


class Pseudo(Stage):
    name = "pseudo"

    def __init__(self, most_rounds: int, averaging: Averaging, label: Label) -> None:
        self.most_rounds, self._averaging, self._label = most_rounds, averaging, label

    def begin(self, state: State) -> State:
        unfitted = state.unfitted if self._averaging.hold_out else None
        return state.but(model=unfitted or state.model, unfitted=None)

    def round(self, state: State) -> Steps[State]:
        curriculum = state.recall(Curriculum)
        paced = curriculum.pace or self._label.pace
        pace = Pace(*paced) if paced else Pace(1, self._averaging.devices, 0)
        if self._label.rule != "none" and state.round % pace.every == 0:
            percent = min(self._label.most_percent, curriculum.percent + pace.percent)
            state = state.keeping(curriculum, percent=percent)
            state, labellers = yield from self._centre(state, pace.devices)
            total = yield from ask_sum(state, PseudoLabel(percent=percent if paced else None), labellers)
            state = state.accepting(total.senders)
        return (yield from self._averaging.step(state, self.name))

    def estimate(self, device: Workload) -> Work:
        label, turns = self._label, device.turns(self.most_rounds, self._averaging.devices)
        labelled: float = min(device.kept, label.count)
        if label.pace:
            labelled = device.kept * min(label.most_percent, label.pace[2] * (self.most_rounds + 1) / 2) / 100
        trained = turns * (device.gold + labelled) * self._averaging.epochs * device.passes
        sent = turns * device.weights
        return Work(device.gold + device.pool, turns * (device.gold + device.kept), trained, sent, 3 * sent)

    def _centre(self, state: State, devices: int) -> Steps[tuple[State, list[str]]]:
        """Sample this round's labellers and, if the recipe says so, centre the model on their pools."""
        random = generator(self._averaging.seed, self.name, state.round, "label")
        labellers = sample(state.having("pool"), devices, random, state.pods)
        if self._label.centred and labellers:
            labelled = sample(state.having("gold"), GOLD_DEVICES, random, state.pods)
            # The first head is refined once more. Devices cache their pass, so it costs little.
            for _ in range(2 if state.round == 0 else 1):
                state = yield from centred(state, labellers, labelled, hold_out=self._averaging.hold_out)
        return state, labellers
