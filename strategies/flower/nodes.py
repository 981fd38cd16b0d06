"""Ordinary Flower nodes under stock `Strategy.start`: waiting for them, and reading their replies."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, Error, Message, MetricRecord
from flwr.serverapp import Grid

from fewfed.common.errors import RunError
from fewfed.common.protocol.payload import Payload

log = logging.getLogger("flwr")
WAIT_S = 600
_COUNT = "num-examples"
_NO_HANDLER = "No evaluate function registered"
_POLL_S = 1
Read = TypeVar("Read")


@dataclass(frozen=True)
class Nodes:
    min_available_nodes: int = 1
    wait_s: float = WAIT_S
    fraction_evaluate: float = 1.0

    def __post_init__(self) -> None:
        if self.min_available_nodes < 1 or not 0 <= self.fraction_evaluate <= 1:
            raise ValueError("Give a min_available_nodes of 1 or more, and a fraction_evaluate from 0 to 1.")

    def awaited(self, grid: Grid) -> list[int]:
        give_up, wanted = time.monotonic() + self.wait_s, self.min_available_nodes
        while len(online := list(grid.get_node_ids())) < wanted:
            if time.monotonic() >= give_up:
                raise RunError(
                    f"{len(online)} of {wanted} nodes connected within {self.wait_s:g} s. "
                    "Start more SuperNodes, lower min_available_nodes, or raise wait_s."
                )
            log.info("Waiting for nodes: %d of %d are connected.", len(online), wanted)
            time.sleep(_POLL_S)
        return online


class TolerantGrid:
    """A grid that calls its ClientApp in this process raises where a SuperNode would reply with an error."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        try:
            return list(self._grid.send_and_receive(sent := list(messages), timeout=timeout))
        except ValueError as error:
            if _NO_HANDLER not in str(error):
                raise
            return [Message(Error(0, str(error)), reply_to=message) for message in sent]


def cannot_evaluate(reply: Message) -> bool:
    return reply.has_error() and _NO_HANDLER in (reply.error.reason or "")


def sound(replies: Iterable[Message], read: Callable[[str, Message], Read]) -> dict[str, Read]:
    """By node, in order. Any other is left out and named in the log."""
    contents = {}
    for reply in replies:
        name = str(reply.metadata.src_node_id)
        try:
            if reply.has_error():
                raise ValueError(reply.error.reason)
            contents[name] = read(name, reply)
        except (EOFError, TypeError, ValueError) as error:  # the first two are from an undecodable array
            log.warning("The reply of node %s is left out: %s", name, error)
    return dict(sorted(contents.items()))


def metrics_in(reply: Message) -> dict[str, Any]:
    records = reply.content.metric_records.values()
    metrics: dict[str, Any] = {_COUNT: 1} | {
        key: value for record in records for key, value in record.items()
    }
    if isinstance(metrics[_COUNT], list) or not 0 <= metrics[_COUNT] < 1e18:
        raise ValueError(f"its {_COUNT} is not a count")
    return metrics


@dataclass(frozen=True)
class NodeUpdate:
    weights: np.ndarray
    count: float
    loss: float
    status: float
    metrics: dict[str, Any]


def update_in(reply: Message, sent: Mapping[str, Array]) -> NodeUpdate:
    """`sent` has the arrays that it was to train."""
    metrics, records = metrics_in(reply), reply.content.array_records.values()
    if len(records) != 1:
        raise ValueError(f"it has {len(records)} records of weights, not one")
    weights = _weights(*records, sent=sent)
    figures = {key: value for key, value in metrics.items() if not isinstance(value, list)}
    if not Payload(figures, {"weights": weights}).finite:
        raise ValueError("it is not finite")
    return NodeUpdate(
        weights, metrics[_COUNT], figures.get("loss", 0), max(0, figures.get("status", 1)), metrics
    )


def mean_metrics(metrics: Iterable[Mapping[str, Any]]) -> MetricRecord | None:
    """Weighted by `num-examples`, each over the nodes that report it; a list, in its commonest length."""
    reports: dict[str, dict[tuple[int, ...], list[tuple[Any, float]]]] = {}
    for own in metrics:
        for key, value in own.items():
            if key != _COUNT and own[_COUNT]:
                reports.setdefault(key, {}).setdefault(np.shape(value), []).append((value, own[_COUNT]))
    means = MetricRecord()
    for key, by_shape in reports.items():
        values, counts = zip(*max(by_shape.values(), key=len), strict=True)
        means[key] = np.average(np.array(values, float), axis=0, weights=counts).tolist()
    return means or None


def _weights(record: Mapping[str, Array], *, sent: Mapping[str, Array]) -> np.ndarray:
    """Matched by name if it has the names that were sent, and otherwise by position."""
    arrays = [record[name].numpy() for name in (sent if record.keys() == sent.keys() else record)]
    shapes = [tuple(size for size in like.shape if size != 1) for like in sent.values()]
    if [array.squeeze().shape for array in arrays] != shapes or any(
        a.dtype.kind not in "biuf" for a in arrays
    ):
        raise ValueError("its arrays are not numbers in the shapes that were sent")
    dtype = np.result_type(np.float32, *(like.dtype for like in sent.values()))
    return np.concatenate([array.ravel() for array in arrays], dtype=dtype)
