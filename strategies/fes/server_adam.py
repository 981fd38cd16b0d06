"""Training on gold labels once a run has deepened: devices send gradients, and the server runs Adam.

A device with a handful of labels takes a step or two in a round, and a fresh Adam's first steps follow only
the gradient's signs. Lower layers need many small steps under one optimiser, however the labels are spread.
"""

from dataclasses import dataclass, field

import numpy as np

from fewfed.common.protocol.fedavg import GoldGradient, GoldGradientSum
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.exchange import Steps, ask_sum, in_pods
from fewfed.strategies.core.state import State, array, number

_BATCH = 8
_MOST_STEPS = 16  # in an epoch, beyond one for each pod; with more labels, batches grow
_BETAS, _EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class _Moments:
    mean: np.ndarray = array()
    square: np.ndarray = array()
    steps: int = number()


@dataclass(frozen=True, kw_only=True)
class ServerAdam(Averaging):
    """Each step is on a part of one pod's labels. The rates fall linearly to zero over the stage."""

    rates: np.ndarray = field(compare=False)  # of each weight
    clip: float

    def step(self, state: State, stage: str) -> Steps[State]:
        if not state.ref.deepened:
            return (yield from super().step(state, stage))
        batches, count, loss = self._batches(state, stage), 0.0, 0.0
        for at, (pod, request) in enumerate(batches):
            total = yield from ask_sum(state, request, pod)
            state = state.accepting(total.senders)
            if total.sums.count:
                state = self._moved(state, total.sums, (state.round + at / len(batches)) / self.rounds)
                count, loss = count + total.sums.count, loss + total.sums.loss
        return state.but(round=state.round + 1).reporting(loss=loss / count if count else None)

    def _batches(self, state: State, stage: str) -> list[tuple[list[str], GoldGradient]]:
        """Those of a round, in order."""
        pods = in_pods(self.trainers(state, stage), state.pods)
        labels = [sum(state.clients[name].gold for name in pod) for pod in pods]
        size, batches = max(_BATCH, sum(labels) / _MOST_STEPS), []
        parts = [max(1, round(own / size)) for own in labels]
        for epoch in range(state.round * self.epochs, (state.round + 1) * self.epochs):
            own = [
                (pod, GoldGradient(hold_out=self.hold_out, shuffle=epoch, part=part, parts=count))
                for pod, count in zip(pods, parts, strict=True)
                for part in range(count)
            ]
            batches += [own[at] for at in generator(self.seed, stage, "order", epoch).permutation(len(own))]
        return batches

    def _moved(self, state: State, sums: GoldGradientSum, progress: float) -> State:
        gradient = sums.gradient / sums.count
        if self.clip:
            gradient = gradient * self.clip / max(self.clip, float(np.linalg.norm(gradient)))
        gradient = gradient * min(1, sums.count / _BATCH)  # or a lone label would count as a whole batch
        old, (first, second) = state.recall(_Moments), _BETAS
        mean, square = (old.mean, old.square) if old.steps else (0, 0)
        new = _Moments(
            first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient**2, old.steps + 1
        )
        spread = np.sqrt(new.square / (1 - second**new.steps)) + _EPSILON
        change = self.rates * (1 - progress) * new.mean / (1 - first**new.steps) / spread
        weights = state.model.weights
        return state.but(model=state.model.but(weights=(weights - change).astype(weights.dtype))).keeping(new)
