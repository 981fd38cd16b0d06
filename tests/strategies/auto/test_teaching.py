import numpy as np
import pytest
from helpers import play, update_to

from fewfed.common.protocol.message import Reply
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.validation import ScoreSums
from fewfed.strategies.auto.teaching import Teaching
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.state import ClientInfo, State

HEAD, UNFITTED_HEAD = (Parameters(weights=np.zeros(1), head_bias=np.array([bias])) for bias in (1.0, 2.0))


def teach(gains, gold=64):
    """Each round of training adds 1 to the weights. The held-out labels show these gains."""
    state = State(HEAD, {"a": ClientInfo(gold=gold, pool=100)}, unfitted=UNFITTED_HEAD)
    stage, gains, asked = Teaching(3, Averaging()), np.array(gains), []

    def answer(query, name):
        if query.request.verb == "score":
            return ScoreSums(count=len(gains), sum=gains.sum(), squares=gains @ gains)
        if query.request.verb == "usual":
            return query.request.reply()
        return Reply() if query.request.verb == "teach" else update_to(query, query.model.weights + 1)

    while not stage.finished(state):
        state, exchanges = play(stage.round(state), answer)
        asked += exchanges
    return state, stage.findings(state)["tuning_kept"], asked


def test_a_clearly_better_student_fits_every_label_and_is_kept():
    state, kept, asked = teach([0.1, 0.3] * 8)
    assert (kept, state.model["weights"]) == (True, 4)
    assert [each.request.hold_out for each in asked if each.request.verb == "train"] == [True] * 3 + [False]
    assert (asked[-1].request.verb, asked[-1].model.weights) == ("usual", 4)  # of the tuned features
    assert {each.model["head_bias"][0] for each in asked} == {2}  # never the head that saw the fold


@pytest.mark.parametrize(("gains", "rounds"), [([0.5, -0.4] * 8, 3), ([-0.1, 0.05] * 8, 1), ([0.3] * 4, 1)])
def test_without_clear_evidence_the_head_stays_as_it_was(gains, rounds):
    state, kept, _ = teach(gains)
    assert (kept, state.round, state.model) == (False, rounds, HEAD)


def test_too_few_labels_to_judge_by_cost_no_training():
    assert teach([1.0] * 16, gold=31)[1:] == (None, [])
