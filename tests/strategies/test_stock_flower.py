"""Stages under stock `Strategy.start`, with an ordinary ClientApp on nodes 2 and 3."""

import time

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fewfed import RunError
from fewfed.common.portable.head import apply_head
from fewfed.common.recipe.schema import Keep, Merge
from fewfed.common.stats.moments import Block, sums
from fewfed.deploy.engines.inline import InlineGrid
from fewfed.flower import FedPA, Life, StatusAware
from fewfed.strategies.auto.moments import Moments
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.fedavg import Gold
from fewfed.strategies.fl2.alternate import Alternate
from fewfed.strategies.ode.streaming import Streaming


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


def model_of(depth):
    return ArrayRecord({f"layers.{at}.weight": Array(np.zeros((2, 3), np.float32)) for at in range(depth)})


def started(kind, grid, rounds=2, **options):
    if kind is not Life:
        return kind(**options).start(grid, model_of(2), num_rounds=rounds)
    life = Life({depth: model_of(depth) for depth in (2, 1)}, **options)
    return life.start(grid, life.initial_arrays, num_rounds=rounds)


def node(message, change=lambda content: content):
    """It trains every weight to 1, and its loss is its id."""
    at, sent = message.metadata.dst_node_id, message.content.get("student", message.content["arrays"])
    content = {"metrics": MetricRecord({"num-examples": at, "loss": at, "status": 0.5, "by-class": [at, 1]})}
    if message.metadata.message_type == "train":
        content["arrays"] = ArrayRecord([np.ones_like(each) for each in sent.to_numpy_ndarrays()])
    return Message(RecordDict(change(content)), reply_to=message)


def is_trained(result):
    return all((each > 0.8).all() and (each < 2).all() for each in result.arrays.to_numpy_ndarrays())


public = pytest.mark.parametrize("kind", [FedPA, StatusAware, Life])


@public
def test_no_round_is_spent_before_nodes_come(kind, monkeypatch):
    grid = InlineGrid([])
    monkeypatch.setattr(time, "sleep", lambda _: grid.nodes.update({len(grid.nodes) + 2: node}))
    assert is_trained(started(kind, grid))
    assert is_trained(started(kind, grid, min_available_nodes=3)) and len(grid.nodes) == 3
    with pytest.raises(RunError, match="3 of 4 nodes connected within 0 s"):
        started(kind, grid, min_available_nodes=4, wait_s=0)


@public
def test_metrics_are_those_of_stock_fedavg(kind):
    stock, ours = (started(each, InlineGrid([node] * 3)) for each in (FedAvg, kind))
    for key, value in stock.train_metrics_clientapp[1].items():
        assert ours.train_metrics_clientapp[1][key] == pytest.approx(value)
        assert ours.evaluate_metrics_clientapp[2][key] == pytest.approx(value)
    assert not started(kind, InlineGrid([node]), fraction_evaluate=0).evaluate_metrics_clientapp


def test_each_node_evaluates_its_own_level():
    asked = []

    def noting(message):
        if message.metadata.message_type == "evaluate":
            asked.append((message.content["config"]["level"], list(message.content["arrays"])))
        return node(message)

    started(Life, InlineGrid([noting] * 2))
    assert sorted(asked) == [(depth, list(model_of(depth))) for depth in (1, 2)]


@public
@pytest.mark.parametrize("in_process", [True, False])
def test_an_app_with_no_evaluate_handler_is_asked_once(kind, in_process):
    app, failed = ClientApp(), []
    app.train()(lambda message, _: node(message))

    def supernode(message):
        try:
            return app(message, Context(1, 2, {}, RecordDict(), {}))
        except ValueError as error:
            failed.append(message)
            if in_process:
                raise
            return Message(Error(2, f"{type(error)}:<'{error}'>"), reply_to=message)

    result = started(kind, InlineGrid([supernode]), rounds=4)
    assert is_trained(result) and not result.evaluate_metrics_clientapp and len(failed) == 1


def each_array(change):
    def changed(content):
        arrays = content.get("arrays", ArrayRecord()).to_numpy_ndarrays()
        return content | {"arrays": ArrayRecord({str(at): change(each) for at, each in enumerate(arrays)})}

    return changed


MALFORMED = {
    "no arrays": lambda content: {"metrics": content["metrics"]},
    "two records": lambda content: content | {"more": model_of(1)},
    "no tensors": lambda content: content | {"arrays": ArrayRecord()},
    "short": each_array(lambda array: Array(array[1:])),
    "transposed": each_array(lambda array: Array(9 * array.T)),
    "text": each_array(lambda array: Array(array.astype(str))),
    "not finite": each_array(lambda array: Array(array * np.nan)),
    "undecodable": each_array(lambda array: Array("float32", array.shape, "numpy.ndarray", b"")),
    "a list of counts": lambda content: content | {"metrics": MetricRecord({"num-examples": [1]})},
    "a negative count": lambda content: content | {"metrics": MetricRecord({"num-examples": -3})},
}


@public
@pytest.mark.parametrize("change", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_reply_is_left_out_and_its_node_named(kind, change, caplog):
    grid = InlineGrid([lambda message: node(message, change), node, node, node])
    assert is_trained(started(kind, grid)) and "node 2 is left out" in caplog.text


@public
def test_odd_metrics_cost_a_node_nothing(kind):
    odd = MetricRecord({"num-examples": 1, "loss": [1, 2], "status": [1], "gold": 0, "by-class": [1]})
    result = started(
        kind, InlineGrid([lambda each: node(each, lambda own: own | {"metrics": odd}), node, node])
    )
    assert is_trained(result) and len(result.train_metrics_clientapp[1]["by-class"]) == 2
