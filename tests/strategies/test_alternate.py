import numpy as np
import pytest
from helpers import play

from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.schema import Merge
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.merge import shares_of
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fl2.alternate import Alternate
from fewfed.strategies.fl2.fedmatch import FedMatch

HOLDERS = {
    "a": ClientInfo(pool=9),
    "b": ClientInfo(pool=900),
    "c": ClientInfo(pool=9),
    "server": ClientInfo(gold=4, pool=7),
}
STATE = State({"weights": np.float32([12]), "statistics": np.zeros((2, 1))}, HOLDERS)


@pytest.mark.parametrize(
    ("statuses", "expected"), [([0.5, 0.75, 0.75], [0.5, 0.25, 0.25]), ([1, 1], [0.5, 0.5])]
)
def test_status_aware_shares_ignore_size(statuses, expected):
    shares = shares_of([{"status": status, "count": 10**at} for at, status in enumerate(statuses)], "status")
    assert np.divide(shares, sum(shares)).tolist() == expected


def answer(exchange, name):
    """Devices step down by 4, 8 and 8. The server steps up by 1, and alone measures the statistics."""
    step, status = {"a": (-4, 0.5), "b": (-8, 0.75), "c": (-8, 0.75), "server": (1, None)}[name]
    arrays = {"weights": exchange.request.arrays["weights"] + step, "signature": np.float32([step])}
    measured = {"statistics": np.ones((2, 1))} if name == "server" else {}
    return Payload({"count": HOLDERS[name].pool, "status": status}, arrays | measured)


def test_devices_then_momentum_then_the_server():
    stage = Alternate(2, Averaging(merge=Merge(weights="status", momentum=0.5), examples="pool"), 5)
    state, (pools, gold) = play(stage.round(STATE), answer)
    assert (list(pools.snapshots), list(gold.snapshots)) == (["a", "b", "c"], ["server"])
    assert (gold.request.arrays["weights"], state.model["weights"]) == (6, 7)
    assert state.model["statistics"].all()
    assert play(stage.round(state), answer)[0].model["weights"] == 7 - (3 + 6) + 1


def test_a_device_with_no_confident_example_sits_out():
    def idle_b(exchange, name):
        reply = answer(exchange, name)
        return Payload({"count": 0}, reply.arrays) if name == "b" else reply

    stage = Alternate(1, Averaging(merge=Merge(weights="uniform"), examples="pool"), 5)
    assert play(stage.round(STATE), idle_b)[0].model["weights"] == 12 - 6 + 1


def test_fedmatch_splits_the_weights_and_sends_the_nearest_peers():
    stage = FedMatch(2, Averaging(merge=Merge(weights="uniform"), examples="pool"), 5)
    state, (first, _) = play(stage.round(STATE), answer)
    _, (second, _) = play(stage.round(state), answer)
    assert first.arrays_for("a")["sigma"] == pytest.approx(10) and "peers" not in first.arrays_for("a")
    assert second.arrays_for("a")["sigma"] == pytest.approx(11)  # only the server moved it
    assert second.arrays_for("b")["peers"].tolist() == [[4], [8]]
