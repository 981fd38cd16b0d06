from collections import Counter

import numpy as np
import pytest
import torch
from helpers import play

from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.fedavg import GoldGradientSum
from fewfed.common.protocol.model import Parameters
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fes.server_adam import ServerAdam

TARGET = np.array([3.0, -0.1])
ADAM = ServerAdam(devices=32, epochs=2, rounds=2, rates=np.full(2, 0.2), clip=1)


def state_of(labels):
    names = [f"d{at}" for at in range(len(labels))]
    clients = {name: ClientInfo(gold=own) for name, own in zip(names, labels, strict=True)}
    pods = [names[at : at + 3] for at in range(0, len(names), 3)]
    return State(Parameters(weights=np.zeros(2)), clients, ref=ModelRef(fingerprint="").deeper(), pods=pods)


def answering(state):
    """Every row's loss is half the squared distance to the target."""

    def answer(query, name):
        count = len(range(state.clients[name].gold)[query.request.part :: query.request.parts])
        return GoldGradientSum(count=count, loss=count / 2, gradient=count * (query.model.weights - TARGET))

    return answer


@pytest.mark.parametrize("labels", [[32], [8, 8, 16], [4, 2, 2] * 4])
def test_it_takes_the_steps_of_one_machine_however_the_labels_are_spread(labels):
    state = state_of(labels)
    for _ in range(2):
        state, _ = play(ADAM.step(state, "gold"), answering(state))

    weights = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.Adam([weights], 0.2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 16)
    for _ in range(16):
        weights.grad = weights.detach() - torch.tensor(TARGET)
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimiser.step()
        schedule.step()
    assert state.model.weights == pytest.approx(weights.detach().numpy(), abs=1e-5)
    assert (state.round, state.figures.loss) == (2, 0.5)


def test_many_labels_make_larger_batches_and_each_is_used_once_an_epoch():
    state = state_of([1000] * 6)
    queries = play(ADAM.step(state, "gold"), answering(state))[1]
    batches = Counter((*each.snapshots, each.request.shuffle, each.request.part) for each in queries)
    assert list(batches.values()) == [1] * 32 and {each.request.parts for each in queries} == {8}


def test_a_round_that_nobody_answers_changes_nothing():
    state = play(ADAM.step(state_of([8]), "gold"), lambda *_: None)[0]
    assert (state.model.weights.any(), state.round, state.figures.loss) == (False, 1, None)
