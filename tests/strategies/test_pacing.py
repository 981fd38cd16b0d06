"""Pacing, its search and early stopping, against scripted devices whose model is one number."""

import numpy as np
import pytest
from helpers import play

from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import build_recipe
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fes.pacing import Pace, Search, aug_e
from fewfed.strategies.method import stages_of

START = State({"weights": np.zeros(1)}, {name: ClientInfo(gold=4, pool=120) for name in "abcd"})


def run(*settings, step=lambda percent: 0.01, stage=-1):
    """A round of training adds `step(percent labelled)` to the model, which is also its held-out score."""
    table = {"method": "fes", "task": {"inputs": "text"}, "data": {"train": "-"}, "label": {"centred": False}}
    stage = stages_of(build_recipe(table, settings))[stage]

    def answer(exchange, name):
        value = float(exchange.request.arrays["weights"][0])
        if exchange.verb == "label":
            return Payload({"pseudo": 1, "snapshot": str(exchange.request.fields["percent"])})
        if exchange.verb == "score":
            return Payload({"count": 1, "sum": 0.5 + value, "squares": (0.5 + value) ** 2})
        percent = max(int(snapshot or 0) for snapshot in exchange.snapshots.values())
        return Payload({"count": 1, "loss": 1.0}, {"weights": np.array([value + step(percent)])})

    state, rounds = START, []
    while not stage.finished(state):
        packed = Payload.from_bytes(state.packed().to_bytes())  # as after a resume
        state, exchanges = play(stage.round(State.unpacked(packed.fields, packed.arrays)), answer)
        rounds.append((state, {exchange.verb: exchange for exchange in exchanges}))
    return state, rounds


def test_the_pace_sets_when_who_and_how_many():
    _, rounds = run("rounds=6", "stop.patience=0", "label.pace=[2, 3, 30]", "label.most_percent=80")
    events = [exchanges.get("label") for _, exchanges in rounds]
    assert [event and event.request.fields["percent"] for event in events] == [30, None, 60, None, 80, None]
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
    trials = [each.notes["trial"] for each, _ in rounds]
    assert len(list(filter(None, trials))) == 5 + 2 * 2
    assert tuple(state.notes["pace"]) == (1, 4, 5)
    assert all(each.model["weights"] == 0 for each, _ in rounds[:8])  # trials leave the model alone
    assert (state.round, len(rounds)) == (6, 9 + 3)
    assert state.model["weights"] == pytest.approx(0.03)  # at 5, 15 and 25 percent


def test_the_published_search_tries_27_paces_then_its_shortlist_of_8_when_progress_stalls():
    _, rounds = run("rounds=16", "label.search=published", "stop.patience=0", step=lambda percent: 0)
    trials = [each.notes["trial"] for each, _ in rounds]
    assert [bool(trial) for trial in trials] == [True] * 27 * 5 + [False] * 5 + [True] * 8 * 5 + [False]
    assert max(len(each.forks) for each, _ in rounds) <= 3  # the best so far, the trial and early stopping's


def test_steady_progress_starts_no_second_search():
    _, rounds = run("rounds=12", "label.search=quick")
    assert sum(bool(each.notes["trial"]) for each, _ in rounds) == 9


@pytest.mark.parametrize(("rounds", "searches"), [(20, False), (60, True)])
def test_the_preset_searches_only_in_long_runs(rounds, searches):
    assert any(each.notes.get("trial") for each, _ in run(f"rounds={rounds}")[1]) == searches


def test_a_plateau_ends_the_stage_restores_the_best_model_and_refits_on_every_label():
    steps = {20: 0.1, 40: -0.02, 60: -0.02, 80: 0.001}
    state, rounds = run("rounds=20", "stop.patience=2", step=steps.get)
    assert [exchanges["train"].request.fields["hold_out"] for _, exchanges in rounds] == [True] * 3 + [False]
    assert rounds[-1][1]["train"].request.arrays["weights"] == pytest.approx(0.1)
    assert state.forks == {}


def test_the_gold_baseline_fits_every_label_and_hands_on_a_model_that_has_not():
    state, rounds = run("rounds=20", "round.gold_rounds=3", stage=0)
    assert [exchanges["train"].request.fields["hold_out"] for _, exchanges in rounds] == [True, True, False]
    assert (state.model["weights"], state.forks["unfitted"].model["weights"]) == pytest.approx((0.03, 0.02))
