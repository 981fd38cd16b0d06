"""The head under differential privacy: self-training on noisy class sums, guarded by the server's labels.

The first round finds the features' common direction, which is then left out, so that an example's bounded
length is spent on what tells it from others. Each later round brings class sums. Noisy sums count as the
exact examples that they are worth. The server's own rows and the classes' names are used without noise.
Shapes are as in `common.protocol.auto`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fewfed.common.portable.head import softmax
from fewfed.common.protocol.auto import GROUPS, SPLITS, FeatureMoments, Panel, ScoreBlends, Scores
from fewfed.common.protocol.payload import SERVER, Arrays
from fewfed.common.protocol.private import SENSITIVITY, SumPrivately
from fewfed.common.recipe.schema import Privacy
from fewfed.common.stats.accounting import epsilon_of, rho_of
from fewfed.common.stats.moments import unit_rows
from fewfed.common.wording import counted
from fewfed.strategies.auto import discriminant, guard, tracks
from fewfed.strategies.auto.familiar import surveyed
from fewfed.strategies.auto.fit import Fit
from fewfed.strategies.auto.names import Member
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State, array, number

_SHARES = (0.1, 0.3, 0.3, 0.3)  # of the budget, by round
_SOFT_WORTH = 0.25  # of a soft label, where a gold one has 1
_DOUBT = 16.0  # examples' worth of belief that a class's mean is as its name says, or else the common one
_NAME_LENGTH = 0.15  # of such a mean
_DAMPING = 0.3  # of a discriminant that takes features to be independent
_TEACHER_SHARPNESS = 2.0
_SCALES = np.array([0.5, 0.7, 1.0, 1.5, 2.3])
_TAUGHT_ODDS = 2.0
_AUDIBLE = 3  # times the length of the noise in a class's sum: examples that are worth about nine exact ones


@dataclass(frozen=True)
class _Memory:
    axis: np.ndarray = array()
    own: np.ndarray = array()  # the server's class sums, by split
    own_experts: np.ndarray = array()  # its discriminants [E, S, width + 1, C]
    noisy: np.ndarray = array()  # the devices' sums over all passes: gold, then soft
    variance: float = number()  # of each of those numbers
    passes: float = number()  # each counted by the share of devices that sent more than noise
    rho: float = number()  # the most that a device has spent
    log_likelihood: np.ndarray = array()  # of each setting, on the server's labels


class Private(Stage):
    name, most_rounds = "private", len(_SHARES)

    def __init__(self, classes: int, member: Member, privacy: Privacy) -> None:
        self._classes, self._names, self._privacy = classes, member.names, privacy
        self._rho = rho_of(privacy.epsilon or 0, privacy.delta) * (1 - 1e-9)  # so that shares add up to less

    def round(self, state: State) -> Steps[State]:
        state, known = state.with_head({}), state.recall(_Memory)
        request = SumPrivately(rho=self._rho * _SHARES[state.round])
        if state.round:
            request = request.but(axis=known.axis, teacher=_TEACHER_SHARPNESS * self._blend(known))
        total = yield from ask_sum(state, request, state.clients.keys() - {SERVER})
        state, reply, said = state.accepting(total.senders), total.sums, total.senders.values()
        if state.round:
            share = sum(each.work_done is None for each in said) / len(said)
            noisy, variance = known.noisy + share * reply.sums, known.variance + share**2 * reply.variance
            known = replace(known, noisy=noisy, variance=variance, passes=known.passes + share)
        else:
            known = yield from self._begun(state, _discounted(reply.sums[0], reply.variance))
        known = replace(known, rho=max(known.rho, *(each.rho or 0 for each in said)))
        if known.own.any():
            experts = self._experts(known)
            origin, projection = np.zeros_like(known.axis), _projection(known.axis)
            panel = Panel(origin, projection, True, experts, [0] * len(experts))
            asked = ScoreBlends.of([panel], [state.ref], _settings(len(experts)))
            scores: Scores = (yield from ask_sum(state, asked, [SERVER])).sums
            known = replace(known, log_likelihood=scores.log_likelihood if scores.scored else np.empty(0))
        head = _head(known.axis, self._blend(known))
        state = state.keeping(known).with_head(head).but(round=state.round + 1)
        if self.finished(state) and SERVER in state.clients:  # whose rows alone may be summed without noise
            return (yield from surveyed(state, [SERVER]))
        return state

    def gold_only(self, state: State) -> Arrays | None:
        """From the server's labels."""
        known = state.recall(_Memory)
        if not known.log_likelihood.size:
            return None
        settings = _settings(len(known.own_experts) + 1)
        alone = settings[:, -1] == 0
        weights = softmax(known.log_likelihood[alone]) @ settings[alone, :-1]
        linear = np.tensordot(weights, known.own_experts[:, -1], 1)
        return state.model.with_head(_head(known.axis, linear))

    def findings(self, state: State) -> dict[str, Any]:
        delta = self._privacy.delta
        spent = math.ceil(100 * epsilon_of(state.recall(_Memory).rho, delta)) / 100
        return {"epsilon": min(spent, self._privacy.epsilon or 0), "delta": delta}

    def estimate(self, device: Workload) -> Work:
        rows, table = device.gold + device.pool, (self.most_rounds - 1) * (device.width + 1) * self._classes
        return Work(rows, rows, 0, 4 * table, 2 * table + self.most_rounds * device.weights)  # in 64 bits

    def forecast(self, devices: Sequence[tuple[int, int]], width: int) -> str:
        """For `--dry-run`, from each device's labels and rows if those are known."""
        privacy = self._privacy
        count = len(devices) or privacy.min_pod
        draws = count / (privacy.min_pod - 1) if privacy.masking and count >= privacy.min_pod else count
        noise = SENSITIVITY * math.sqrt(width * draws / (2 * self._rho * sum(_SHARES[1:])))
        needed = round(self._classes * noise * _AUDIBLE)
        text = (
            f"Each device would spend epsilon {privacy.epsilon:g} at delta {privacy.delta:g}. On "
            f"{counted(count, 'device')}, labels or examples tell little unless there are {needed:,} in all."
        )
        for at, what in (1, "examples"), (0, "labels"):
            if 0 < (held := sum(each[at] for each in devices)) < needed:
                remedy = "Hold labels in data.server, or raise privacy.epsilon."
                return f"{text}\nWarning: noise will drown the devices' {held:,} {what}. {remedy}"
        return text

    def _begun(self, state: State, common: np.ndarray) -> Steps[_Memory]:
        server, width = state.clients.keys() & {SERVER}, len(common) - 1
        raw = (yield from ask_sum(state, FeatureMoments(), server)).sums
        direction = common[:-1] + (raw.count * unit_rows(raw.sum[None])[0] if raw.count else 0)
        direction += unit_rows(self._names).mean(axis=0) if self._names.size else 0
        axis, blank = unit_rows(direction[None])[0], np.zeros((SPLITS, self._classes, width + 1))
        known = _Memory(axis, blank, noisy=np.zeros((2 * self._classes, width + 1)))
        basis = Fit(centre=np.zeros(width), projection=_projection(axis), unit=True)
        own = (yield from ask_sum(state, tracks.request([basis], self._classes), server)).sums
        if not own.gold.any():
            return known
        gold, scatter = discriminant.by_split(own.gold), discriminant.by_split(own.gold_scatter)
        experts = discriminant.gold_discriminants(gold, scatter, 1 / width, None)[:-1]
        experts[:, :, -1] += discriminant.log_shares(gold[..., -1])
        return replace(known, own=gold, own_experts=experts)

    def _experts(self, known: _Memory) -> np.ndarray:
        """The server's own, and last the nearest class mean by all that is known."""
        passes, width = known.passes or 1, len(known.axis)
        gold, soft = np.split(_discounted(known.noisy / passes, known.variance / passes**2), 2)
        sums = known.own + gold + _SOFT_WORTH * soft
        counts, centre = sums[..., -1:], sums[..., :-1].sum(axis=1, keepdims=True)
        expected = centre / (counts.sum(axis=1, keepdims=True) + _DOUBT * self._classes)
        if self._names.size:
            names = unit_rows((self._names - self._names.mean(axis=0)) @ _projection(known.axis))
            expected = expected + _NAME_LENGTH * names
        means = (sums[..., :-1] + _DOUBT * expected) / (counts + _DOUBT)
        taught = _DAMPING * width * np.concatenate([means, -(means**2).sum(-1, keepdims=True) / 2], axis=-1)
        tempered = discriminant.tempered_counts(sums + 1e-9, known.own + gold)
        taught[..., -1] += discriminant.log_shares(tempered)
        return np.stack([*known.own_experts, taught.swapaxes(1, 2)])

    def _blend(self, known: _Memory) -> np.ndarray:
        """The map [width + 1, C] from ``[f, 1]``: the settings, as the server's labels bear them out."""
        experts = self._experts(known)[:, GROUPS]
        if not known.log_likelihood.size:
            return experts[-1]
        settings = _settings(len(experts))
        belief = softmax(known.log_likelihood + _TAUGHT_ODDS * settings[:, -1] / settings.sum(axis=1))
        return np.tensordot(belief @ settings, experts, axes=1)


def _discounted(sums: np.ndarray, variance: float) -> np.ndarray:
    """Noisy sums of ``[f, 1]``, scaled down to the number of exact examples whose mean would err as much."""
    counts = np.maximum(sums[..., -1:], 0)
    return sums * counts / (counts + variance * (sums.shape[-1] - 1) + 1e-9)


def _settings(experts: int) -> np.ndarray:
    return np.concatenate([scale * guard.blends(experts) for scale in _SCALES])


def _projection(axis: np.ndarray) -> np.ndarray:
    return (np.eye(len(axis)) - np.outer(axis, axis)).astype(np.float32)


def _head(axis: np.ndarray, linear: np.ndarray) -> Arrays:
    basis = {"head_centre": np.zeros_like(axis), "head_projection": _projection(axis)}
    weights = {"head_weight": np.ascontiguousarray(linear[:-1].T), "head_bias": linear[-1]}
    return {"prompt_weight": np.zeros(1), **basis, **weights}
