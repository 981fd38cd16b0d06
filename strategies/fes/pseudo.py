"""FeS's round: sampled devices relabel their pools if the pace says so; then those with labels train."""

from fewfed.common.protocol.fes import PseudoLabel
from fewfed.common.recipe.schema import Label
from fewfed.common.seeds import generator
from fewfed.strategies.core.averaging import GOLD_DEVICES, Averaging
from fewfed.strategies.core.exchange import Steps, ask_sum, sample
from fewfed.strategies.core.stage import Stage, Work, Workload
from fewfed.strategies.core.state import State
from fewfed.strategies.fes.centring import centred
from fewfed.strategies.fes.pacing import Curriculum, Pace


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
        labellers = sample(state.having("pool"), devices, random)
        if self._label.centred and labellers:
            labelled = sample(state.having("gold"), GOLD_DEVICES, random)
            # The first head is refined once more. Devices cache their pass, so it costs little.
            for _ in range(2 if state.round == 0 else 1):
                state = yield from centred(state, labellers, labelled, hold_out=self._averaging.hold_out)
        return state, labellers
