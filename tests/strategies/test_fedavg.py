from dataclasses import dataclass

import numpy as np
import pytest
from helpers import play, update_to

from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.state import ClientInfo, State, array, arrays, fork, note, number
from fewfed.strategies.fedavg import Gold, WarmUp

STATE = State(
    Parameters({"weights": np.zeros(1, np.float32)}),
    {"a": ClientInfo(gold=1), "b": ClientInfo(gold=3), "c": ClientInfo(pool=9)},
)


@pytest.mark.parametrize(("weights", "expected"), [("count", 7), ("uniform", 6)])
def test_holders_of_labels_are_averaged(weights, expected):
    stage = Gold(1, Averaging(merge=Merge(weights=weights)))
    state, _ = play(
        stage.round(STATE), lambda query, name: update_to(query, *{"a": ([4], 1), "b": ([8], 3)}[name])
    )
    assert state.model["weights"] == [expected]


def test_a_round_with_no_reply_changes_nothing():
    state, _ = play(Gold(1, Averaging()).round(STATE), lambda *_: None)
    assert (state.model, state.clients) == (STATE.model, STATE.clients)


def test_the_servers_labels_always_train_and_take_no_devices_place():
    state = STATE.but(clients=STATE.clients | {"server": ClientInfo(gold=2)})
    _, [exchange] = play(Gold(1, Averaging(devices=1)).round(state), lambda query, _: update_to(query, [0]))
    assert len(exchange.snapshots) == 2 and "server" in exchange.snapshots


@pytest.mark.parametrize(("losses", "rounds"), [([1, 0.5, 0.05, 9], 3), ([1, 0.8, 0.9, 0.8, 0.85, 0.2], 5)])
def test_a_warm_up_ends_at_its_plateau(losses, rounds):
    stage, state = WarmUp(20, Averaging()), STATE
    while not stage.finished(state):
        state, _ = play(
            stage.round(state), lambda query, _, at=state.round: update_to(query, [0], 1, losses[at])
        )
    assert state.round == rounds


@dataclass(frozen=True)
class Memory:
    names: list[str] = note([], "same")
    values: np.ndarray = array("same")
    passes: int = number()
    by_device: dict[str, np.ndarray] = arrays("own.*")
    best: State | None = fork()


def test_a_state_survives_packing():
    best = State(Parameters(weights=np.ones(1)), {"a": ClientInfo(snapshot="s1")})
    state = STATE.but(round=2, unfitted=best.model).keeping(Memory(by_device={"gone": np.ones(1)}))
    memory = Memory(["x"], np.ones(1), 3, {"a.b": np.ones(1)}, best)
    packed = Payload.from_bytes(state.keeping(memory).packed().to_bytes())
    state = State.unpacked(packed.fields, packed.arrays, STATE.ref)
    assert (state.round, state.recall(Memory), state.clients) == (2, memory, STATE.clients)
    assert (state.model.weights, state.unfitted.weights, list(state.snapshots("a"))) == (0, 1, ["s1"])
    assert (state.for_next_stage().recall(Memory).passes, state.for_next_stage().unfitted.weights) == (0, 1)


@pytest.mark.parametrize("rule", ["mean", "median"])
def test_batch_norms_variance_includes_that_between_devices(rule):
    state = STATE.but(model=STATE.model.but(statistics=np.full((2, 1), 7.0)))
    steps = Averaging(merge=Merge(rule=rule)).step(state, "gold")
    state, _ = play(
        steps, lambda query, name: update_to(query, [0], statistics=[[{"a": 0, "b": 4}[name]], [1]])
    )
    assert state.model.statistics.tolist() == [[2], [5]]
