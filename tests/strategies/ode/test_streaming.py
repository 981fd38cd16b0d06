import numpy as np
import pytest
from helpers import play, update_to
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.ode import Arrivals
from fewfed.common.recipe.schema import Keep
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.ode.streaming import Reports, Streaming, class_weights_of, quotas_of

VELOCITIES = np.array([[6.0, 2, 0], [3, 0, 1], [4, 4, 0]])


def test_the_plan():
    quotas = quotas_of(VELOCITIES, 4, 2, 2)
    assert quotas.tolist() == [[2, 2, 0], [2, 0, 2], [2, 2, 0]]
    assert class_weights_of(VELOCITIES, quotas) == pytest.approx([1.3, 0.9, 0.3])


@given(arrays(float, (5, 4), elements=st.sampled_from([0, 0, 0.5, 3, 40])), *[st.integers(1, 6)] * 3)
def test_a_plan_fills_each_buffer_with_what_arrives_there(velocities, capacity, clients, most):
    quotas = quotas_of(velocities, capacity, clients, most)
    assert quotas.sum(axis=1).tolist() == (capacity * velocities.any(axis=1)).tolist()
    assert not quotas[velocities == 0].any() and (quotas > 0).sum(axis=1).max() <= most
    stored = quotas.any(axis=0)
    restored = class_weights_of(velocities, quotas) * quotas.sum(axis=0) * velocities.sum()
    assert restored == pytest.approx(velocities.sum(axis=0) * quotas.sum() * stored)


class Fleet:
    def __init__(self):
        self.velocities, self.gradients = dict(zip("abc", VELOCITIES, strict=True)), {}
        self.stage = Streaming(9, Averaging(devices=1), Keep(rule="valuable", plan=True), capacity=4)
        self.state = State(Parameters({"weights": np.zeros(1)}), {name: ClientInfo(gold=1) for name in "abc"})
        self.random = np.random.default_rng(0)

    def answer(self, query, name):
        if name not in self.velocities:
            return None
        arrays = {"velocities": self.velocities[name]}
        if not query.request.direction.size or (query.request.verb == "rehearse" and name != "c"):
            arrays["gradient"] = self.gradients[name] = self.random.standard_normal(2)
        return Arrivals(**arrays) if query.request.verb == "listen" else update_to(query, [0], **arrays)

    def rounds(self, count):
        for _ in range(count):
            self.state, _ = play(self.stage.round(self.state), self.answer)
        return dict(
            zip(self.state.recall(Reports).planned, self.state.recall(Reports).quotas.tolist(), strict=True)
        )


def test_the_direction_weighs_every_devices_last_gradient_by_its_velocity():
    fleet = Fleet()
    for _ in range(8):
        fleet.rounds(1)
        expected = sum(fleet.velocities[name].sum() / 20 * fleet.gradients[name] for name in "abc")
        assert fleet.state.recall(Reports).direction == pytest.approx(expected)


def test_the_plan_is_renewed_when_velocities_drift_or_devices_come_and_go():
    fleet = Fleet()
    first = fleet.rounds(1)
    fleet.velocities["a"] = np.array([6, 2.1, 0])
    assert fleet.rounds(12) == first and fleet.state.recall(Reports).planned_velocities[0, 1] == 2
    fleet.velocities["a"] = np.array([6, 2, 0.1])
    assert fleet.rounds(12)["a"] == [2, 1, 1]
    fleet.velocities["a"] = np.array([0, 0, 9.0])
    assert fleet.rounds(12)["a"] == [0, 0, 4]
    fleet.velocities["d"] = fleet.velocities.pop("b")
    fleet.state = fleet.state.but(clients=fleet.state.clients | {"d": ClientInfo(gold=1)})
    assert list(fleet.rounds(20)) == ["a", "c", "d"]
