"""The moment head as a stage: each round is one exchange of sums with every client, about one model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fewfed.common.protocol.auto import GROUPS, SPLITS, FeatureMoments, MomentSums, ScoreBlends, Scores
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Arrays
from fewfed.strategies.auto import fit, guard, tracks
from fewfed.strategies.auto.basis import components
from fewfed.strategies.auto.blend import Blend, gold_only_heads
from fewfed.strategies.auto.familiar import surveyed
from fewfed.strategies.auto.fit import Fit
from fewfed.strategies.auto.names import Member
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, array, forks, number

_USUAL_CANDIDATES = 6  # of a track, in a pass


@dataclass(frozen=True)
class _Memory:
    fits: dict[str, State] = forks("fit.*")
    blend_scored: float = number()
    blend_log_likelihood: np.ndarray = array()
    blend_hits: np.ndarray = array()

    @property
    def scores(self) -> Scores:
        return Scores(
            scored=self.blend_scored, log_likelihood=self.blend_log_likelihood, hits=self.blend_hits
        )


@dataclass(frozen=True)
class _Raw:
    """The first member's moments, which are large, and need not be sent twice."""

    raw_devices: float = number()
    raw_count: float = number()
    raw_sum: np.ndarray = array()
    raw_scatter: np.ndarray = array()

    @property
    def sums(self) -> MomentSums:
        return MomentSums(**{name.removeprefix("raw_"): value for name, value in vars(self).items()})


class Moments(Stage):
    """An ensemble's members take their rounds in turn, and the last round also weighs them.

    That round ends by learning which rows are usual for the first member.
    It hands on, as `unfitted`, heads that have not seen the validation fold.
    """

    name = "moments"

    def __init__(self, classes: int, members: Sequence[Member]) -> None:
        self._classes, self._members = classes, members
        self.most_rounds = len(members) * fit.MAX_EXCHANGES

    def round(self, state: State) -> Steps[State]:
        state, members = state.but(model=state.model.with_heads([{}] * len(self._members))), self.fits(state)
        at = next(at for at, fits in enumerate(members) if not fit.finished(fits[0]))
        about = state.but(model=state.model.member(at), ref=self._members[at].ref or state.ref)
        if members[at][0].projection.size:
            request = tracks.request(members[at], self._classes)
            total = yield from ask_sum(about, request, state.clients)
            state = state.accepting(total.senders)
            members[at] = tracks.refitted(members[at], request, total.sums)
        else:
            raw = yield from ask_sum(about, FeatureMoments(), state.clients)
            state, sums = state.accepting(raw.senders), raw.sums
            state = state if at else state.keeping(_Raw(sums.devices, sums.count, sums.sum, sums.scatter))
            members[at] = tracks.begun(members[at][0], sums, self._classes, self._members[at])

        blend, done = Blend.of(members, self._classes), all(fit.finished(fits[0]) for fits in members)
        labels, scores = max(fits[0].gold_count for fits in members), Scores()
        if done and labels and len(blend.kinds) > 1:
            refs = [member.ref or state.ref for member in self._members]
            asked = ScoreBlends.of(blend.panels, refs, blend.settings)
            scored = yield from ask_sum(state, asked, state.clients)
            state, scores = state.accepting(scored.senders), scored.sums
        heads = blend.heads(scores)
        state = state.but(unfitted=state.model.with_heads(blend.heads(scores, split=0)))
        state = state.but(model=state.model.with_heads(heads))
        if done:  # in an ensemble the first member may have no say, so its rows are classed by it alone
            own = heads if len(members) == 1 else Blend.of(members[:1], self._classes).heads(Scores())
            first = state.model.member(0).with_head(own[0])
            about = state.but(model=first, ref=self._members[0].ref or state.ref)
            state = yield from surveyed(state, state.clients, state.recall(_Raw).sums, about)
            state = state.keeping(_Raw())
        kept = {
            f"{member}.{track}": State(Parameters()).keeping(each)
            for member, fits in enumerate(members)
            for track, each in enumerate(fits)
        }
        memory = _Memory(kept, scores.scored, scores.log_likelihood, scores.hits)
        return state.keeping(memory).but(round=state.round + 1, done=done)

    def rounds_expected(self, state: State) -> int:
        """Without the spare exchange, until late labels call for it."""
        usual = len(self._members) * (1 + fit.PASSES)
        return min(super().rounds_expected(state), max(usual, state.round + 1))

    def fits(self, state: State) -> list[list[Fit]]:
        """By member and track. A checkpoint of format 1 holds one track, in the state itself."""
        members: list[list[Fit]] = [[] for _ in self._members]
        for name, each in sorted((state.recall(_Memory).fits or {"0.0": state}).items()):
            members[int(name.partition(".")[0])].append(each.recall(Fit))
        return [fits or [Fit()] for fits in members]

    def gold_only(self, state: State) -> Arrays | None:
        members = self.fits(state)
        labelled = any(fits[0].gold_count for fits in members)
        return state.model.with_heads(gold_only_heads(members)) if labelled else None

    def findings(self, state: State) -> dict[str, Any]:
        members, scores = self.fits(state), state.recall(_Memory).scores
        blend = Blend.of(members, self._classes)
        estimate = fit.estimate(members[0][-1])
        if scores.scored:
            estimate = guard.estimate_accuracy(blend.belief(scores), scores.hits, round(scores.scored))
        return guard.findings_of(estimate) | {"class_shares": blend.class_shares(scores)}

    def estimate(self, device: Workload) -> Work:
        """Of one member."""
        rows, width, task = device.gold + device.pool, device.width, device.recipe.task
        kept = min(width, components(self._classes, device.gold))
        table, tracks = (kept + 1) * self._classes, 1 + bool(task.prompted or task.names)
        sums = SPLITS * kept**2 / 2 + (SPLITS * tracks + GROUPS) * table
        asked = device.weights + width * kept + (SPLITS + GROUPS * _USUAL_CANDIDATES) * tracks * table
        up = width**2 + fit.PASSES * sums + 2 * width * self._classes  # a triangle and a table in float64
        return Work(rows, rows, 0, up, fit.PASSES * asked + width**2)
