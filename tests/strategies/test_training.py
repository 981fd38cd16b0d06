import numpy as np
import pytest
from helpers import play

from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fedavg import Gold, WarmUp

STATE = State(
    {"weights": np.zeros(1, np.float32)},
    {"a": ClientInfo(gold=1), "b": ClientInfo(gold=3), "c": ClientInfo(pool=9)},
)


def update(value, count, loss=1.0):
    return Payload({"count": count, "loss": loss}, {"weights": np.float32([value])})


@pytest.mark.parametrize(("weights", "expected"), [("count", 7), ("uniform", 6)])
def test_holders_of_labels_are_averaged(weights, expected):
    stage = Gold(1, Averaging(merge=Merge(weights=weights)))
    state, _ = play(stage.round(STATE), lambda _, name: {"a": update(4, 1), "b": update(8, 3)}[name])
    assert state.model["weights"] == [expected]


def test_a_round_with_no_reply_changes_nothing():
    state, _ = play(Gold(1, Averaging()).round(STATE), lambda *_: None)
    assert (state.model, state.clients) == (STATE.model, STATE.clients)


def test_the_servers_labels_always_train_and_take_no_devices_place():
    state = STATE.but(clients=STATE.clients | {"server": ClientInfo(gold=2)})
    _, [exchange] = play(Gold(1, Averaging(devices=1)).round(state), lambda *_: update(0, 1))
    assert len(exchange.snapshots) == 2 and "server" in exchange.snapshots


@pytest.mark.parametrize(("losses", "rounds"), [([1, 0.5, 0.05, 9], 3), ([1, 0.8, 0.9, 0.8, 0.85, 0.2], 5)])
def test_a_warm_up_ends_at_its_plateau(losses, rounds):
    stage, state = WarmUp(20, Averaging()), STATE
    while not stage.finished(state):
        state, _ = play(stage.round(state), lambda *_: update(0, 1, losses[state.round]))  # noqa: B023
    assert state.round == rounds


def test_a_state_survives_packing():
    fork = STATE.but(model={"weights": np.ones(1)}, clients={"a": ClientInfo(snapshot="s1")})
    packed = Payload.from_bytes(STATE.but(round=2, forks={"best": fork}).noting(x=[1]).packed().to_bytes())
    state = State.unpacked(packed.fields, packed.arrays)
    assert (state.round, state.notes, state.clients) == (2, {"x": [1]}, STATE.clients)
    assert (state.model["weights"], state.forks["best"].model["weights"]) == (0, 1)
    assert list(state.snapshots("a")) == ["s1"]


def test_batch_norms_variance_includes_that_between_devices():
    state = STATE.but(model=STATE.model | {"statistics": np.zeros((2, 1))})
    replies = {
        name: Payload({"count": 1}, {"weights": np.zeros(1), "statistics": np.array([[mean], [1.0]])})
        for name, mean in {"a": 0, "b": 4}.items()
    }
    assert Averaging().merged(state, replies).model["statistics"].tolist() == [[2], [5]]
