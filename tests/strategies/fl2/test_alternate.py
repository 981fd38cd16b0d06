import numpy as np
import pytest
from helpers import play, update_to

from fewfed.common.protocol.model import Parameters
from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fedavg import Gold
from fewfed.strategies.fl2.alternate import Alternate, FedMatch

HOLDERS = {
    "a": ClientInfo(pool=9),
    "b": ClientInfo(pool=900),
    "c": ClientInfo(pool=9),
    "server": ClientInfo(gold=4, pool=7),
}
STATE = State(Parameters({"weights": np.float32([12]), "statistics": np.zeros((2, 1))}), HOLDERS)


@pytest.mark.parametrize(("statuses", "mean"), [([0.5, 0.75, 0.75], 0.75), ([1, 1, 1], 1)])
def test_status_aware_shares_ignore_size(statuses, mean):
    def reply(query, name):
        at = "abc".index(name)
        return update_to(query, [at], 10**at, status=statuses[at])

    stage = Gold(1, Averaging(merge=Merge(weights="status"), examples="pool"))
    assert play(stage.round(STATE), reply)[0].model.weights == pytest.approx(mean)


def answer(query, name):
    """Devices step down by 4, 8 and 8. The server steps up by 1, and alone measures the statistics."""
    step, status = {"a": (-4, 0.5), "b": (-8, 0.75), "c": (-8, 0.75), "server": (1, None)}[name]
    more = {"statistics": np.ones((2, 1))} if name == "server" else {"signature": np.float32([step])}
    return update_to(query, query.model.weights + step, HOLDERS[name].pool, status=status, **more)


def test_devices_then_momentum_then_the_server():
    stage = Alternate(2, Averaging(merge=Merge(weights="status", momentum=0.5), examples="pool"), 5)
    state, (pools, gold) = play(stage.round(STATE), answer)
    assert (list(pools.snapshots), list(gold.snapshots)) == (["a", "b", "c"], ["server"])
    assert (gold.model.weights, state.model["weights"]) == (6, 7)
    assert state.model["statistics"].all()
    assert play(stage.round(state), answer)[0].model["weights"] == 7 - (3 + 6) + 1


def test_a_device_with_no_confident_example_sits_out():
    def idle_b(query, name):
        return update_to(query, [99], 0) if name == "b" else answer(query, name)

    stage = Alternate(1, Averaging(merge=Merge(weights="uniform"), examples="pool"), 5)
    assert play(stage.round(STATE), idle_b)[0].model["weights"] == 12 - 6 + 1


def test_fedmatch_splits_the_weights_and_sends_the_nearest_peers():
    stage = FedMatch(2, Averaging(merge=Merge(weights="uniform"), examples="pool"), 5)
    state, (first, _) = play(stage.round(STATE), answer)
    _, (second, _) = play(stage.round(state), answer)
    assert first.request_for("a").sigma == pytest.approx(10) and not first.request_for("a").peers.size
    assert second.request_for("a").sigma == pytest.approx(11)  # only the server moved it
    assert second.request_for("b").peers.tolist() == [[4], [8]]
