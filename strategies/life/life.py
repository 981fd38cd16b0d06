"""LIFE: leader-driven hierarchical aggregation. Only its slides are public, so this is a reconstruction."""

import math
from itertools import pairwise
from typing import Any

from fewfed.common.protocol.fedavg import Update
from fewfed.common.protocol.life import RELAYED_EXAMPLES, Distil
from fewfed.strategies.core.exchange import Each, Query, Steps, ask_each
from fewfed.strategies.core.merge import Merged
from fewfed.strategies.core.stage import Work, Workload
from fewfed.strategies.core.state import State
from fewfed.strategies.life.layers import averaged, ranked
from fewfed.strategies.life.stage import Levelled, Trained

_ELECTIONS = 3  # in one round, for one pair of levels


class Life(Levelled):
    """Devices never talk to each other, so the groups' sums are simply their level's."""

    def _combine(self, state: State, trained: Trained) -> Steps[State]:
        settings = self._settings
        state = self._stepped(state, trained.means)
        pairs, leaders, tuned = list(pairwise(self.trained_levels)), {}, self.tuned(state)
        last = state.round + 1 >= self.most_rounds
        # Mixing shifts the features under each head, and after the last round nothing would refit it.
        mixing = settings.period and (state.round + 1) % settings.period == 0 and not last
        for upper, lower in pairs if settings.order == "down" else pairs[::-1]:
            if lower.depth not in tuned:
                continue
            if mixing and upper.depth in tuned:
                state = self._with(state, averaged(self.models(state.model), [upper, lower], trained.counts))
            seats = max(1, math.ceil(len(trained.merged[lower.depth].trainers) / settings.group))
            candidates = self._candidates(state, trained, upper.depth) if settings.share else []
            state, led_by = yield from self._lead(state, candidates, seats, upper.depth, lower.depth)
            leaders[str(lower.depth)] = led_by
        if last and settings.share and self.trained_levels[-1].depth in tuned:
            state = yield from self._relay(state, trained)
        return state.reporting(leaders=leaders)

    def estimate(self, device: Workload) -> Work:
        """Every device is taken to lead."""
        work, settings, gold = super().estimate(device), self._settings, device.gold
        if not settings.share:
            return work
        turns = device.turns(self.most_rounds, self._averaging.devices)
        relays = bool(settings.relay and self.most_rounds)
        relayed = relays * min(gold, RELAYED_EXAMPLES) * (1 + settings.variants)
        led, sent = turns * gold * settings.share + relayed, 2 * work.up + bool(relayed) * device.weights
        return Work(gold, led, work.trained + led, sent, 2 * sent)

    def _lead(
        self, state: State, candidates: list[str], seats: int, upper: int, lower: int, **more: Any
    ) -> Steps[tuple[State, list[str]]]:
        """A leader for each seat. One that fails is replaced by the next in rank, within the round."""
        teacher, request = self._lesson(state, upper, lower, **more)
        replies: dict[str, Update] = {}
        for _ in range(_ELECTIONS):
            elected, candidates = candidates[: seats - len(replies)], candidates[seats - len(replies) :]
            [each] = yield from ask_each([query := Query.of(teacher, request, elected)])
            replies |= {name: reply for name, reply in each.replies.items() if reply.count}
            state = state.accepting(each.senders)
        merged = Merged.of_each(query, Each({}, dict(sorted(replies.items()))), self._averaging.merge)
        return self._with(state, {lower: merged.model.weights} if replies else {}), sorted(replies)

    def _lesson(self, state: State, upper: int, lower: int, **more: Any) -> tuple[State, Distil]:
        """The teacher, with the student's head beside its own, and the request."""
        more |= self._settings.model_dump(include={"share", "distillation", "temperature"})
        student, teacher = self.at(state, lower).model, self.at(state, upper)
        request = self._request(Distil, state, student=student.weights, student_level=lower, **more)
        return teacher.but(model=teacher.model.with_level_head(lower, student.head)), request

    def _relay(self, state: State, trained: Trained) -> Steps[State]:
        """Only now are teachers at their best. Each leader goes on from the one before, at a lower rate."""
        *uppers, lower = (level.depth for level in self.trained_levels)
        # Levels alternate, so that no one teacher has all the largest steps.
        leaders = sorted(
            (rank, upper, name)
            for upper in uppers
            for rank, name in enumerate(self._candidates(state, trained, upper)[: self._settings.relay])
        )
        for turn, (_, upper, name) in enumerate(leaders):
            fields = {"variants": self._settings.variants, "progress": turn / len(leaders)}
            state, _ = yield from self._lead(state, [name], 1, upper, lower, **fields)
        return state

    def _candidates(self, state: State, trained: Trained, depth: int) -> list[str]:
        if state.model.serving(depth) != depth:  # its own model has nothing to teach
            return []
        alive = trained.merged[depth].trainers
        able = (name for name in self.members(state, depth) if name in alive or name not in trained.asked)
        return ranked(able, state.clients, alive)
