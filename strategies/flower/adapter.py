"""A stage that trains, as a Flower strategy for ordinary ClientApps."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fewfed.common.protocol.fedavg import Training, Update
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import Parameters
from fewfed.common.seeds import generator
from fewfed.strategies.core.exchange import Each, Query, Round, Total, sample
from fewfed.strategies.core.stage import Stage
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.flower.nodes import (
    Nodes,
    NodeUpdate,
    TolerantGrid,
    cannot_evaluate,
    mean_metrics,
    metrics_in,
    sound,
    update_in,
)

log = logging.getLogger("flwr")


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
        result = super().start(cast(Grid, TolerantGrid(grid)), *arguments, **options)
        if self._round:
            log.warning(
                "num_rounds ended inside a round of %r, whose work is dropped. Raise it.", self._stage.name
            )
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
            settings = {
                **config,
                **self._settings,
                **query.request.settings(),
                **more,
                "server-round": server_round,
            }
            messages.append(
                Message(RecordDict({**records, "config": ConfigRecord(settings)}), int(name), "train")
            )
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        assert self._round
        updates: dict[str, NodeUpdate] = {}
        if exchange := self._round.exchange:
            asked = exchange.asked
            updates = sound(replies, lambda name, reply: update_in(reply, self._to_train(asked[name])))
            self._round.advance(
                [_answer(query, updates, summed=exchange.summed) for query in exchange.queries]
            )
        if not self._round.exchange:
            self._state, self._round = self._round.result, None
        arrays = self._layout if self._round else self._arrays_of(self._state.model)
        return arrays, mean_metrics(each.metrics for each in updates.values())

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
            if cannot_evaluate(reply):
                log.info(
                    "Node %d has no evaluate handler, and is not asked again.", reply.metadata.src_node_id
                )
                self._cannot_evaluate.add(str(reply.metadata.src_node_id))
            else:
                answers.append(reply)
        return mean_metrics(sound(answers, lambda _, reply: metrics_in(reply)).values())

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


def _answer(query: Query, updates: Mapping[str, NodeUpdate], *, summed: bool) -> Total | Each:
    """An ordinary node sends its weights, so the weighting that a device would do is done here."""
    request = cast(Training, query.request)

    def weighted(name: str) -> Update:
        own = updates[name]
        trained, envelope = Parameters(weights=own.weights), Envelope(status=own.status)
        return Update.of(request, query.model, trained, own.count, own.loss, envelope=envelope)

    senders = {name: Envelope() for name in updates if name in query.snapshots}
    if not summed:
        return Each(senders, {name: weighted(name) for name in senders})
    layout = Update.layout({"weights": request.start(query.model).size, "statistics": 0})
    return Total(senders, Update.total((weighted(name).arrays() for name in senders), layout))


def shaped(weights: np.ndarray, layout: Mapping[str, Array]) -> ArrayRecord:
    ends = np.cumsum([np.prod(array.shape, dtype=int) for array in layout.values()])
    parts = zip(layout.items(), np.split(weights, ends[:-1]), strict=True)
    return ArrayRecord(
        {name: Array(part.reshape(like.shape).astype(like.dtype)) for (name, like), part in parts}
    )


def flat(arrays: Mapping[str, Array]) -> np.ndarray:
    return np.concatenate([array.numpy().ravel() for array in arrays.values()])
