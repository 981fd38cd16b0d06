"""Stages under stock `Strategy.start`, with an ordinary ClientApp on nodes 2 and 3."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fewfed.common.moments import Block, sums
from fewfed.common.portable.head import apply_head
from fewfed.common.recipe.schema import Keep, Merge
from fewfed.deploy.engines.inline import InlineGrid
from fewfed.strategies.averaging import Averaging
from fewfed.strategies.fl2.alternate import Alternate
from fewfed.strategies.moments.stage import Moments
from fewfed.strategies.ode.streaming import Streaming
from fewfed.strategies.training import Gold


def start(stage, rounds, answer):
    """`answer(node, others)` gives a node's metrics and other arrays. Each adds its id to the weights."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        others = {name: array.numpy() for name, array in message.content.get("others", {}).items()}
        metrics, others = answer(context.node_id, others)
        content = {
            "arrays": ArrayRecord(
                [each + context.node_id for each in message.content["arrays"].to_numpy_ndarrays()]
            ),
            "others": ArrayRecord({name: Array(array) for name, array in others.items()}),
            "metrics": MetricRecord(metrics),
        }
        return Message(RecordDict(content), reply_to=message)

    grid = InlineGrid(
        [lambda sent: app(sent, Context(1, sent.metadata.dst_node_id, {}, RecordDict(), {}))] * 2
    )
    result = stage.start(grid, ArrayRecord([np.zeros((2, 2)), np.ones(1)]), num_rounds=rounds)
    return result.arrays


def test_gold_weighs_by_count():
    arrays = start(Gold(2, Averaging()), 2, lambda node, _: ({"num-examples": 3 if node == 3 else 1}, {}))
    assert [each.tolist() for each in arrays.to_numpy_ndarrays()] == [[[5.5] * 2] * 2, [6.5]]


def test_alternate_weighs_by_status():
    stage = Alternate(1, Averaging(merge=Merge(weights="status"), examples="pool"), 1)
    arrays = start(
        stage, 1, lambda node, _: ({"num-examples": 10**node, "status": {2: 0.7, 3: 0.9}[node]}, {})
    )
    assert arrays.to_numpy_ndarrays()[1] == pytest.approx([1 + (3 * 2 + 3) / 4])


def test_streaming_sends_each_node_its_quotas():
    quotas = {}

    def answer(node, others):
        quotas[node] = others.get("quotas", np.empty(0)).tolist()
        return {"num-examples": 1}, {"velocities": np.eye(2)[node - 2]}

    arrays = start(Streaming(1, Averaging(), Keep(rule="reservoir", plan=True), 4), 3, answer)
    assert (quotas, arrays.to_numpy_ndarrays()[1].tolist()) == ({2: [4, 0], 3: [0, 4]}, [3.5])


@pytest.mark.parametrize("width", [5, 300])
def test_moments_leave_a_head_that_ignores_the_length_of_wide_features(width):
    labels, random = np.arange(40) % 2, np.random.default_rng(0)
    features = (6 * labels[:, None] + random.standard_normal((40, width))).astype(np.float32)
    block, stage = Block(features, None, labels, np.arange(40) // 5), Moments(2)
    start(stage, stage.most_rounds, lambda _, request: ({}, sums(request, [block])))
    logits, stretched = (
        apply_head(stage.model, torch.zeros(40, 2), torch.tensor(each))
        for each in (features, 2 * features - features.mean(axis=0))
    )
    assert logits.argmax(dim=1).tolist() == labels.tolist()
    assert torch.allclose(logits, stretched, atol=1e-3) == (width == 300)
