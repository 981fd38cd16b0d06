"""The moment head as a stage: each round is one exchange of sums with every client."""

from typing import Any

from fewfed.common.protocol.auto import FeatureMoments
from fewfed.common.protocol.payload import Arrays
from fewfed.strategies.auto import fit
from fewfed.strategies.core.exchange import Steps, ask_sum
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State

_USUAL_COMPONENTS = 96


class Moments(Stage):
    """Hands on, as `unfitted`, a head that has not seen the validation fold."""

    name, most_rounds = "moments", fit.MAX_EXCHANGES

    def __init__(self, classes: int, *, prompted: bool) -> None:
        self._classes, self._prompted = classes, prompted

    def round(self, state: State) -> Steps[State]:
        state, known = state.with_head({}), state.recall(fit.Fit)
        if known.projection.size:
            total = yield from ask_sum(state, fit.request(known, self._classes), state.clients)
            state, known = state.accepting(total.senders), fit.refitted(known, total.sums)
        else:
            raw = yield from ask_sum(state, FeatureMoments(), state.clients)
            state = state.accepting(raw.senders)
            known = fit.with_basis(known, raw.sums, self._classes, prompted=self._prompted)
        unfitted = state.model.with_head(fit.held_out_head(known))
        state = state.keeping(known).with_head(fit.head(known))
        return state.but(round=state.round + 1, done=fit.finished(known), unfitted=unfitted)

    def gold_only(self, state: State) -> Arrays | None:
        head = fit.gold_only_head(state.recall(fit.Fit))
        return state.model.with_head(head) if head else None

    def findings(self, state: State) -> dict[str, Any]:
        estimate = fit.estimate(known := state.recall(fit.Fit))
        return {
            "estimated_accuracy": estimate and estimate.accuracy,
            "estimated_accuracy_interval": estimate and [estimate.low, estimate.high],
            "class_shares": known.shares.tolist() or None,
        }

    def estimate(self, device: Workload) -> Work:
        rows, rounds = device.gold + device.pool, self.most_rounds
        up = device.width**2 + rounds * _USUAL_COMPONENTS**2  # the first is a triangle in float64
        return Work(rows, rows, 0, up, rounds * (device.weights + device.width * _USUAL_COMPONENTS))
