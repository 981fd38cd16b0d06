"""A stage that trains, as a Flower strategy for ordinary ClientApps."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fewfed.common.errors import RunError
from fewfed.common.protocol.fedavg import Training, Update
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import Parameters
from fewfed.common.seeds import generator
from fewfed.strategies.core.exchange import Each, Query, Round, Total, sample
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import ClientInfo, State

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


@dataclass(frozen=True)
class _NodeUpdate:
    weights: np.ndarray
    metrics: dict[str, Any]

    @property
    def numbers(self) -> dict[str, float]:
        return {key: value for key, value in self.metrics.items() if not isinstance(value, list)}


class _TolerantGrid:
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


class StageStrategy(Strategy):
    """Under stock `Strategy.start`, each Flower round carries one exchange.

    A node is sent "arrays" and "config", which includes the `verb`. It answers with "arrays" and "metrics",
    which includes `num-examples`.
    """

    def __init__(self, stage: Stage, nodes: Nodes, settings: Mapping[str, Any] | None = None) -> None:
        """`settings` are added to each node's config."""
        self._stage, self._nodes, self._settings = stage, nodes, settings or {}
        self._state, self._layout = State(Parameters()), ArrayRecord()
        self._round: Round | None = None  # while one is under way
        self._cannot_evaluate: set[str] = set()

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        self._cannot_evaluate = set()
        result = super().start(cast(Grid, _TolerantGrid(grid)), *arguments, **options)
        if self._round:
            stage = self._stage.name
            log.warning("num_rounds ended inside a round of %r, whose work is dropped. Raise it.", stage)
            self._round = None
        return result

    def summary(self) -> None:
        log.info("\t└──> fewfed stage %r", self._stage.name)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._round:
            known = self._state if server_round > 1 else State(Parameters())
            clients = {str(node): ClientInfo(gold=1) for node in self._nodes.awaited(grid)}
            self._layout = arrays
            self._round = Round(self._stage.round(known.but(model=self._model_in(arrays), clients=clients)))
        messages = []
        for name, query in self._round.exchange.asked.items() if self._round.exchange else ():
            records, more = self._content(query)
            settings = {**config, **self._settings, **query.request.settings(), **more}
            own = ConfigRecord(settings | {"server-round": server_round})
            messages.append(Message(RecordDict({**records, "config": own}), int(name), "train"))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self._round
        updates: dict[str, _NodeUpdate] = {}
        if exchange := self._round.exchange:
            asked = exchange.asked
            updates = _sound(replies, lambda name, reply: _update_in(reply, self._to_train(asked[name])))
            answers = [_answer(query, updates, summed=exchange.summed) for query in exchange.queries]
            self._round.advance(answers)
        if not self._round.exchange:
            self._state, self._round = self._round.result, None
        arrays = self._layout if self._round else self._arrays_of(self._state.model)
        return arrays, _mean_metrics(each.metrics for each in updates.values())

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Only between the stage's own rounds, since the model does not change inside one."""
        if self._round:
            return []
        able = (self._state.clients.keys() & map(str, grid.get_node_ids())) - self._cannot_evaluate
        count = math.ceil(self._nodes.fraction_evaluate * len(able))
        messages = []
        for name in sample(able, count, generator("evaluate", server_round)):
            own, fields = self._to_evaluate(arrays, name)
            settings = ConfigRecord({**config, **fields, "server-round": server_round})
            messages.append(Message(RecordDict({"arrays": own, "config": settings}), int(name), "evaluate"))
        return messages

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        answers = []
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_error() and _NO_HANDLER in (reply.error.reason or ""):
                log.info("Node %d has no evaluate handler, and is not asked again.", node)
                self._cannot_evaluate.add(str(node))
            else:
                answers.append(reply)
        return _mean_metrics(_sound(answers, lambda _, reply: _metrics_in(reply)).values())

    def _to_evaluate(self, arrays: ArrayRecord, name: str) -> tuple[ArrayRecord, dict[str, int]]:
        """A node's model, and what its config should say of it."""
        return arrays, {}

    def _content(self, query: Query) -> tuple[dict[str, ArrayRecord], dict[str, int]]:
        """Likewise, for training."""
        return {"arrays": self._arrays_of(query.model)}, {}

    def _to_train(self, query: Query) -> Mapping[str, Array]:
        """The layout of the arrays that a reply must have."""
        return self._layout

    def _model_in(self, arrays: ArrayRecord) -> Parameters:
        return Parameters(weights=flat(arrays))

    def _arrays_of(self, model: Parameters) -> ArrayRecord:
        return shaped(model.weights, self._layout)


def _answer(query: Query, updates: Mapping[str, _NodeUpdate], *, summed: bool) -> Total | Each:
    """An ordinary node sends its weights, so the weighting that a device would do is done here."""
    request = cast(Training, query.request)

    def weighted(name: str) -> Update:
        trained, said = Parameters(weights=updates[name].weights), updates[name].numbers
        envelope = Envelope(status=max(0, said.get("status", 1)))
        return Update.of(request, query.model, trained, said[_COUNT], said.get("loss", 0), envelope=envelope)

    senders = {name: Envelope() for name in updates if name in query.snapshots}
    if not summed:
        return Each(senders, {name: weighted(name) for name in senders})
    layout = Update.layout({"weights": request.start(query.model).size, "statistics": 0})
    return Total(senders, Update.total((weighted(name).arrays() for name in senders), layout))


def shaped(weights: np.ndarray, layout: Mapping[str, Array]) -> ArrayRecord:
    ends = np.cumsum([np.prod(array.shape, dtype=int) for array in layout.values()])
    parts = zip(layout.items(), np.split(weights, ends[:-1]), strict=True)
    arrays = {name: Array(part.reshape(like.shape).astype(like.dtype)) for (name, like), part in parts}
    return ArrayRecord(arrays)


def flat(arrays: Mapping[str, Array]) -> np.ndarray:
    return np.concatenate([array.numpy().ravel() for array in arrays.values()])


def _sound(replies: Iterable[Message], read: Callable[[str, Message], Read]) -> dict[str, Read]:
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


def _metrics_in(reply: Message) -> dict[str, Any]:
    metrics: dict[str, Any] = {_COUNT: 1}
    for record in reply.content.metric_records.values():
        metrics.update(record)
    if isinstance(metrics[_COUNT], list) or not 0 <= metrics[_COUNT] < 1e18:
        raise ValueError(f"its {_COUNT} is not a count")
    return metrics


def _update_in(reply: Message, sent: Mapping[str, Array]) -> _NodeUpdate:
    """Its arrays are matched to those `sent` by name if it has the same names, and otherwise by position."""
    metrics, records = _metrics_in(reply), reply.content.array_records.values()
    if len(records) != 1:
        raise ValueError(f"it has {len(records)} records of weights, not one")
    [record] = records
    arrays = [record[name].numpy() for name in (sent if record.keys() == sent.keys() else record)]
    shapes = [tuple(size for size in like.shape if size != 1) for like in sent.values()]
    numeric = all(array.dtype.kind in "biuf" for array in arrays)
    if not numeric or [array.squeeze().shape for array in arrays] != shapes:
        raise ValueError("its arrays are not numbers in the shapes that were sent")
    dtype = np.result_type(np.float32, *(like.dtype for like in sent.values()))
    update = _NodeUpdate(np.concatenate([array.ravel() for array in arrays], dtype=dtype), metrics)
    if not (np.isfinite(update.weights).all() and all(map(math.isfinite, update.numbers.values()))):
        raise ValueError("it is not finite")
    return update


def _mean_metrics(metrics: Iterable[Mapping[str, Any]]) -> MetricRecord | None:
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
