"""FedPA and the server's optimisers, under stock `Strategy.start` with an ordinary ClientApp."""

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fewfed.common.flower.grid import InlineGrid
from fewfed.common.recipe.schema import Merge
from fewfed.flower import FedPA, posterior_update
from fewfed.strategies.core.merge import Momentum, server_step

QUADRATICS = {2: (1, 0), 3: (4, 1)}  # each node's curvature and optimum; together their optimum is 0.8


def settled(strategy, answer, rounds=60):
    app = ClientApp()

    @app.train()
    def train(message, context):
        received, config = message.content["arrays"].to_numpy_ndarrays(), message.content["config"]
        arrays = ArrayRecord(answer(received, config, *QUADRATICS[context.node_id]))
        return Message(
            RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message
        )

    grid = InlineGrid(
        [lambda sent: app(sent, Context(1, sent.metadata.dst_node_id, {}, RecordDict(), {}))] * 2
    )
    return strategy.start(grid, ArrayRecord([np.zeros(1)]), num_rounds=rounds).arrays.to_numpy_ndarrays()[0][
        0
    ]


@pytest.mark.parametrize(("steps", "expected"), [(1, 0.8), (10, 0.604126), (150, 0.5)])
def test_while_burning_in_it_is_fedavg_and_settles_off_the_optimum(steps, expected):
    def answer(received, config, curvature, optimum):
        weights = received[0].copy()

        def epoch():
            for _ in range(steps):
                weights[:] -= 0.1 * curvature * (weights - optimum)
                yield [weights]

        return posterior_update(received, epoch, config)

    strategy = FedPA(epochs=1, burn_in_epochs=0, burn_in_rounds=99)
    assert settled(strategy, answer) == pytest.approx(expected, abs=1e-6)


def test_with_samples_of_the_true_posteriors_it_settles_at_the_optimum():
    def answer(received, config, curvature, optimum):
        spread = (2 * curvature) ** -0.5  # two samples so far either side have variance 1 / curvature
        epochs = iter([[99], [optimum + spread - 1, optimum + spread + 1], [optimum - spread]])
        return posterior_update(received, lambda: ([np.array([each])] for each in next(epochs)), config)

    strategy = FedPA(epochs=3, shrinkage=1e7, shrinkage_unit="absolute", rate=0.2)
    assert settled(strategy, answer) == pytest.approx(0.8, abs=1e-5)


def test_it_needs_an_epoch_to_sample():
    with pytest.raises(ValueError, match="Raise epochs"):
        FedPA(epochs=1)


@pytest.mark.parametrize(
    ("optimiser", "steps"),
    [("adam", [0.3 / 0.301, 0.67 / (0.2491**0.5 + 0.001)]), ("adagrad", [3 / 3.001, 4 / 5.001])],
)
def test_adaptive_steps_along_deltas_of_three_and_four(optimiser, steps):
    weights, memory = np.zeros(1), Momentum()
    for delta in (3, 4):
        weights, memory = server_step(weights, weights - delta, memory, Merge(optimiser=optimiser))
    assert weights == pytest.approx([-0.01 * sum(steps)])
