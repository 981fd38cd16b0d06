"""The public strategies under stock `Strategy.start`, with ordinary nodes."""

import time

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from fewfed import RunError
from fewfed.common.flower.grid import InlineGrid
from fewfed.flower import FedPA, Life, StatusAware


@pytest.mark.parametrize(("strategy", "mean"), [(FedPA(), 3200 / 1100), (StatusAware(momentum=0), 9 / 4)])
def test_nodes_are_weighed_by_count_or_by_status(strategy, mean):
    def adding_its_id(message):
        at, sent = message.metadata.dst_node_id, message.content["arrays"].to_numpy_ndarrays()
        metrics = MetricRecord({"num-examples": 10**at, "status": {2: 0.7, 3: 0.9}[at]})
        return Message(
            RecordDict({"arrays": ArrayRecord([each + at for each in sent]), "metrics": metrics}),
            reply_to=message,
        )

    arrays = strategy.start(InlineGrid([adding_its_id] * 2), ArrayRecord([np.ones(1)]), num_rounds=1).arrays
    assert arrays.to_numpy_ndarrays()[0] == pytest.approx(1 + mean)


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
