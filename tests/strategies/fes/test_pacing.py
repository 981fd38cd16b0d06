"""Pacing, its search and early stopping, against scripted devices whose model is one number."""

import numpy as np
import pytest
from helpers import play, update_to

from fewfed.common.protocol.message import Envelope, Reply
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.validation import ScoreSums
from fewfed.common.recipe.reading import build_recipe
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fes.pacing import Curriculum, Pace, Search, aug_e
from fewfed.strategies.method import stages_of

START = State(Parameters({"weights": np.zeros(1)}), {name: ClientInfo(gold=4, pool=120) for name in "abcd"})


def run(*settings, step=lambda percent: 0.01, stage=-1):
    """A round of training adds `step(percent labelled)` to the model, which is also its held-out score."""
    table = {"method": "fes", "task": {"inputs": "text"}, "data": {"train": "-"}, "label": {"centred": False}}
    stage = stages_of(build_recipe(table, settings))[stage]

    def answer(query, name):
        value = float(query.model.weights[0])
        if query.request.verb == "label":
            return Reply(envelope=Envelope(pseudo=1, snapshot=str(query.request.percent)))
        if query.request.verb == "score":
            return ScoreSums(count=1, sum=0.5 + value, squares=(0.5 + value) ** 2)
        percent = max(int(snapshot or 0) for snapshot in query.snapshots.values())
        return update_to(query, [value + step(percent)])

    state, rounds = START, []
    while not stage.finished(state):
        packed = Payload.from_bytes(state.packed().to_bytes())  # as after a resume
        state, exchanges = play(stage.round(State.unpacked(packed.fields, packed.arrays, state.ref)), answer)
        rounds.append((state, {query.request.verb: query for query in exchanges}))
    return state, rounds


def forks_of(state):
    return state.packed().fields["forks"]


def test_the_pace_sets_when_who_and_how_many():
    _, rounds = run("rounds=6", "stop.patience=0", "label.pace=[2, 3, 30]", "label.most_percent=80")
    events = [exchanges.get("label") for _, exchanges in rounds]
    assert [event and event.request.percent for event in events] == [30, None, 60, None, 80, None]
    assert len(events[0].snapshots) == 3


def test_aug_e():
    assert aug_e(0.06, Pace(2, 4, 2), inference_s=0.5, training_s=1) == pytest.approx(2)


def test_losses_are_ranked_by_size_and_gains_by_cost():
    cheap, dear, search = Pace(4, 1, 1), Pace(1, 4, 4), Search.published(2)
    assert search.ranked([(dear, 0.02), (cheap, 0.01)]) == [cheap, dear]
    assert search.ranked([(dear, -0.02), (cheap, -0.01)]) == [cheap, dear]


def test_the_quick_search_drops_poor_paces_early_and_goes_on_from_the_winner():
    state, rounds = run(
        "rounds=6",
        "label.search=quick",
        "label.pace=[1, 4, 10]",
        step=lambda percent: 0.01 * (percent % 10 == 5),
    )
    trials = [each.figures.trial for each, _ in rounds]
    assert len(list(filter(None, trials))) == 5 + 2 * 2
    assert tuple(state.recall(Curriculum).pace) == (1, 4, 5)
    assert all(each.model["weights"] == 0 for each, _ in rounds[:8])  # trials leave the model alone
    assert (state.round, len(rounds)) == (6, 9 + 3)
    assert state.model["weights"] == pytest.approx(0.03)  # at 5, 15 and 25 percent


def test_the_published_search_tries_27_paces_then_its_shortlist_of_8_when_progress_stalls():
    _, rounds = run("rounds=16", "label.search=published", "stop.patience=0", step=lambda percent: 0)
    trials = [each.figures.trial for each, _ in rounds]
    assert [bool(trial) for trial in trials] == [True] * 27 * 5 + [False] * 5 + [True] * 8 * 5 + [False]
    assert (
        max(len(forks_of(each)) for each, _ in rounds) <= 3
    )  # the best so far, the trial and early stopping's


def test_steady_progress_starts_no_second_search():
    _, rounds = run("rounds=12", "label.search=quick")
    assert sum(bool(each.figures.trial) for each, _ in rounds) == 9


@pytest.mark.parametrize(("rounds", "searches"), [(20, False), (60, True)])
def test_the_preset_searches_only_in_long_runs(rounds, searches):
    assert any(each.figures.trial for each, _ in run(f"rounds={rounds}")[1]) == searches


def test_a_plateau_ends_the_stage_restores_the_best_model_and_refits_on_every_label():
    steps = {20: 0.1, 40: -0.02, 60: -0.02, 80: 0.001}
    state, rounds = run("rounds=20", "stop.patience=2", step=steps.get)
    assert [exchanges["train"].request.hold_out for _, exchanges in rounds] == [True] * 3 + [False]
    assert rounds[-1][1]["train"].model.weights == pytest.approx(0.1)
    assert forks_of(state) == {}


def test_the_gold_baseline_fits_every_label_and_hands_on_a_model_that_has_not():
    state, rounds = run("rounds=20", "round.gold_rounds=3", stage=0)
    assert [exchanges["train"].request.hold_out for _, exchanges in rounds] == [True, True, False]
    assert (state.model["weights"], state.unfitted.weights) == pytest.approx((0.03, 0.02))
