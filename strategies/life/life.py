"""LIFE: leader-driven hierarchical aggregation. Only its slides are public, so this is a reconstruction."""

import math
from itertools import pairwise
from typing import Any

import numpy as np

from fewfed.strategies.core.exchange import Replies, Steps
from fewfed.strategies.core.merge import weighted_mean
from fewfed.strategies.core.state import State
from fewfed.strategies.life.election import groups_of, ranked
from fewfed.strategies.life.layers import averaged
from fewfed.strategies.life.stage import Levelled, Trained

_ELECTIONS = 3  # in one round, for one pair of levels


class Life(Levelled):
    """Devices never talk to each other, so the server forms the sum of each leader's group."""

    def _combine(self, state: State, trained: Trained) -> Steps[State]:
        settings = self._settings
        state = self._stepped(
            state, {depth: self._by_group(own) for depth, own in trained.replies.items() if own}
        )
        pairs, leaders = list(pairwise(self._levels)), {}
        last = state.round + 1 >= self.most_rounds
        # Mixing shifts the features under each head, and after the last round nothing would refit it.
        mixing = settings.period and (state.round + 1) % settings.period == 0 and not last
        for upper, lower in pairs if settings.order == "down" else pairs[::-1]:
            if mixing:
                state = self._with(state, averaged(self._models(state), [upper, lower], trained.counts))
            replies = yield from self._lead(state, trained, upper.depth, lower.depth)
            state, leaders[str(lower.depth)] = state.accepting(replies), sorted(replies)
            if replies:
                state = self._with(state, {lower.depth: self._mean(dict(sorted(replies.items())))})
        if last and settings.share:
            state = yield from self._relay(state, trained)
        return state.noting(leaders=leaders)

    def _groups(self, replies: Replies) -> list[list[str]]:
        return groups_of(list(replies), math.ceil(len(replies) / self._settings.group))

    def _by_group(self, replies: Replies) -> np.ndarray:
        merge = self._averaging.merge
        if (merge.rule, merge.weights) != ("mean", "count"):  # which cannot be taken a group at a time
            return self._mean(replies)
        groups = [{name: replies[name] for name in group} for group in self._groups(replies)]
        return weighted_mean(
            [self._mean(group) for group in groups], [sum(self._shares(group)) for group in groups]
        )

    def _lead(self, state: State, trained: Trained, upper: int, lower: int) -> Steps[Replies]:
        """A leader for each group. One that fails is replaced by the next in rank, within the round."""
        candidates = self._candidates(state, trained, upper)
        seats = max(1, len(self._groups(trained.replies[lower])))
        replies: Replies = {}
        for _ in range(_ELECTIONS if self._settings.share else 0):
            elected, candidates = candidates[: seats - len(replies)], candidates[seats - len(replies) :]
            replies |= yield from self._teach(state, elected, upper, lower)
        return replies

    def _relay(self, state: State, trained: Trained) -> Steps[State]:
        """Only now are teachers at their best. Each leader goes on from the one before, at a lower rate."""
        *uppers, lower = (level.depth for level in self._levels)
        # Levels alternate, so that no one teacher has all the largest steps.
        leaders = sorted(
            (rank, upper, name)
            for upper in uppers
            for rank, name in enumerate(self._candidates(state, trained, upper)[: self._settings.relay])
        )
        for turn, (_, upper, name) in enumerate(leaders):
            fields = {"variants": self._settings.variants, "progress": turn / len(leaders)}
            if replies := (yield from self._teach(state, [name], upper, lower, **fields)):
                state = self._with(state.accepting(replies), {lower: self._mean(replies)})
        return state

    def _candidates(self, state: State, trained: Trained, depth: int) -> list[str]:
        alive = trained.replies[depth]
        able = (name for name in self._members(state, depth) if name in alive or name not in trained.asked)
        return ranked(able, state.clients, alive)

    def _teach(self, state: State, leaders: list[str], upper: int, lower: int, **more: Any) -> Steps[Replies]:
        fields = self._settings.model_dump(include={"share", "distillation", "temperature"}) | more
        arrays = dict.fromkeys(
            leaders, self._model_at(state, upper) | {"student": self._models(state)[lower]}
        )
        answers = yield from self._ask(state, "lead", arrays, "student", student_level=lower, **fields)
        return {name: reply for name, reply in answers.items() if reply.fields["count"]}
