"""A stage says what a round is. This base class presents it as a Flower strategy."""

import logging
import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.seeds import generator
from fewfed.strategies.core.exchange import Exchange, Steps, sample
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.flower.nodes import (
    OTHERS,
    Nodes,
    TolerantGrid,
    cannot_evaluate,
    mean_metrics,
    metrics_in,
    sound,
    update_in,
)

log = logging.getLogger("flwr")


class Stage(Strategy):
    """fewfed's driver calls `round`. Under stock `Strategy.start`, each Flower round carries one exchange.

    There, an ordinary ClientApp is sent "arrays" and "config", which includes the `verb`, and answers with
    "arrays" and "metrics", which includes `num-examples`. Arrays that are not weights go in "others".
    """

    name: str
    default_client = ClientInfo(gold=1)  # what an ordinary ClientApp is taken to hold
    nodes = Nodes()

    def __init__(self, most_rounds: int) -> None:
        self.most_rounds = most_rounds
        self._state = State({})
        self._steps: Steps[State] | None = None
        self._exchange: Exchange | None = None
        self._layout = ArrayRecord()
        self._sent: dict[str, ArrayRecord] = {}  # what each node is to train
        self._cannot_evaluate: set[str] = set()

    @abstractmethod
    def round(self, state: State) -> Steps[State]:
        """Yield exchanges, receive their replies, and return the next state. Keep nothing on `self`."""

    def begin(self, state: State) -> State:
        """The state to start from, given the one that the stage before left."""
        return state

    def best(self, state: State) -> State:
        """The state to keep if the run must end now."""
        return state

    def gold_only(self, state: State) -> Arrays | None:
        """From the finished stage, its model that has learnt from gold labels alone, if it has one."""
        return None

    def findings(self, state: State) -> dict[str, Any]:
        """What the stage adds to the run's summary."""
        return {}

    def finished(self, state: State) -> bool:
        return state.done or state.round >= self.most_rounds

    @property
    def model(self) -> Arrays:
        """After `start`: the flat weights, and any head that the stage has fitted."""
        return self._state.model

    def start(self, grid: Grid, *arguments: Any, **options: Any) -> Result:
        self._cannot_evaluate = set()
        result = super().start(cast(Grid, TolerantGrid(grid)), *arguments, **options)
        if self._exchange is not None:
            log.warning("num_rounds ended inside a round of %r, whose work is dropped. Raise it.", self.name)
            self._exchange = None
        return result

    def summary(self) -> None:
        log.info("\t└──> fewfed stage %r, at most %d rounds", self.name, self.most_rounds)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if self._exchange is None:
            known = self._state if server_round > 1 else State({})
            clients = {
                str(node): known.clients.get(str(node), self.default_client)
                for node in self.nodes.awaited(grid)
            }
            self._layout = arrays
            self._state = known.but(model=known.model | self._model_in(arrays), clients=clients)
            self._steps = self.round(self._state)
            self._advance(None)
        if self._exchange is None:
            return []
        exchange = self._exchange

        def content(name: str) -> RecordDict:
            settings = {**config, **exchange.fields_for(name), "server-round": server_round}
            chosen = ConfigRecord({key: value for key, value in settings.items() if value is not None})
            return RecordDict({**self._records(exchange, name), "config": chosen})

        contents = {name: content(name) for name in exchange.snapshots}
        trained = "student" if exchange.trains == "student" else "arrays"
        self._sent = {
            name: each.array_records[trained]
            for name, each in contents.items()
            if "weights" in exchange.shapes_for(name)
        }
        return [Message(each, int(name), "train") for name, each in contents.items()]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        payloads = sound(replies, lambda name, reply: update_in(reply, self._sent.get(name)))
        self._sent = {}
        if self._exchange is not None:
            self._advance(payloads)
        metrics = mean_metrics(payload.fields["metrics"] for payload in payloads.values())
        return self._arrays_of(self._state.model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Only between the stage's own rounds, since the model does not change inside one."""
        if self._exchange is not None:
            return []
        able = (self._state.clients.keys() & map(str, grid.get_node_ids())) - self._cannot_evaluate
        count = math.ceil(self.nodes.fraction_evaluate * len(able))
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
        payloads = sound(answers, lambda _, reply: Payload(metrics_in(reply)))
        return mean_metrics(payload.fields for payload in payloads.values())

    def _to_evaluate(self, arrays: ArrayRecord, name: str) -> tuple[ArrayRecord, dict[str, int]]:
        """A node's model, and what its config should say of it."""
        return arrays, {}

    def _advance(self, replies: dict[str, Payload] | None) -> None:
        assert self._steps is not None
        try:
            self._exchange = next(self._steps) if replies is None else self._steps.send(replies)
        except StopIteration as end:
            self._exchange, self._state = None, end.value

    def _model_in(self, arrays: ArrayRecord) -> Arrays:
        return {"weights": flat(arrays)}

    def _arrays_of(self, model: Arrays) -> ArrayRecord:
        return shaped(model["weights"], self._layout)

    def _records(self, exchange: Exchange, name: str) -> dict[str, ArrayRecord]:
        arrays = exchange.arrays_for(name)
        others = {key: Array(array) for key, array in arrays.items() if key != "weights"}
        return {"arrays": self._arrays_of(arrays)} | ({OTHERS: ArrayRecord(others)} if others else {})


def shaped(weights: np.ndarray, layout: Mapping[str, Array]) -> ArrayRecord:
    ends = np.cumsum([np.prod(array.shape, dtype=int) for array in layout.values()])
    parts = zip(layout.items(), np.split(weights, ends[:-1]), strict=True)
    return ArrayRecord(
        {name: Array(part.reshape(like.shape).astype(like.dtype)) for (name, like), part in parts}
    )


def flat(arrays: Mapping[str, Array]) -> np.ndarray:
    return np.concatenate([array.numpy().ravel() for array in arrays.values()])
