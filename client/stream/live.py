"""A real stream. Its arrivals cannot be replayed, so its state is saved with the buffer, not in snapshots."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fewfed.client.storage.store import Store
from fewfed.client.stream.policy import BufferPolicy, StreamState
from fewfed.common.data.examples import Example, class_finder
from fewfed.common.data.numbers import channels_of
from fewfed.common.errors import RefusalError
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import Features
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.ode import Arrivals
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.recipe.schema import Task
from fewfed.common.stats.spread import pooled, spread_sums

Waiting = list[Example]  # of classes that the task lacks
_NOTES = _STATE, _RECEIVED = "stream", "news"  # apart, so that an arrival does not write the model again


class LiveStream:
    """Follows the owner's setup until a run brings one, and never exceeds the owner's capacity."""

    def __init__(self, name: str, store: Store, own: ClientConfig) -> None:
        self._name, self._store, self._own = name, store, own
        state, received = (Payload.from_bytes(raw) if raw else Payload() for raw in map(store.note, _NOTES))
        setup = ClientConfig.model_validate(received.fields) if received.fields else own
        self.setup = self._within_capacity(setup)
        self.stream = replace(StreamState.among(state.arrays), received=received.arrays)
        self._spread = state.arrays.get("spread", _no_spread(self.setup.task))

    def admit(self, encoder: Encoder, examples: Sequence[Example]) -> None:
        """When this returns, they have been judged, and those that stay are on disk."""
        task, before = self.setup.task, self.stream
        examples, unknown = self._by_class(examples)
        waiting = self._newest([*self._store.waiting(task.columns), *unknown]) if unknown else None
        if not examples:
            self._save(before, {}, False, waiting)
            return
        ids = before.seen + 1 + np.arange(len(examples))
        given = self._given(examples)
        inputs = dict(zip(ids.tolist(), (example.inputs for example in examples), strict=True))

        def features(some: np.ndarray) -> Features:
            return Features(encoder, [inputs[at] for at in some.tolist()], self.setup.precision)

        stream = before
        if (np.bincount(given[given >= 0], minlength=len(task.classes)) * (before.counts == 0)).any():
            # The plan knows nothing of this class, and no run may be there to renew it.
            unplanned = {key: each for key, each in before.received.items() if key != "quotas"}
            stream = replace(before, received=unplanned)
        policy = BufferPolicy(self._name, self.setup, encoder, features)
        self.stream = policy.admit(stream, ids, given)
        if task.kind == "numbers":
            values = np.hstack([channels_of(task).values(example.inputs) for example in examples])
            self._spread = pooled([self._spread, spread_sums(values)])
        stayed = {at: examples[at - before.seen - 1] for at in np.intersect1d(ids, self.stream.ids).tolist()}
        self._save(before, stayed, stream is not before, waiting)

    def take_spread(self, task: Task) -> np.ndarray:
        """Of the arrivals since the last call, so that one wild reading does not spoil every later run."""
        taken, self._spread = self._spread, np.zeros_like(self._spread)
        self._save(self.stream, {}, False)
        return taken if _same_channels(task, self.setup.task) else _no_spread(task)

    def hear(self, policy: BufferPolicy, received: Arrays, clock: int, *, summed: bool = False) -> Arrivals:
        """Take in the server's setup and model, and report. A backlog counts as this run's arrivals."""
        # Arrivals are judged by the device's own level, which may not be the run's deepest.
        setup = self._within_capacity(policy.setup.model_copy(update={"tune": policy.encoder.tune}))
        if not _same_channels(setup.task, self.setup.task):
            self._spread = _no_spread(setup.task)
        if setup.task.classes != self.setup.task.classes:
            self._begin_again(replace(policy, setup=setup))
        before = stream = self.stream
        if setup != self.setup or clock < stream.clock:  # another run, with its own model and clock
            stream = replace(stream, gradient=0.0, summed=0, recent=np.empty(0), clock=0, rounds=0.0)
        if (setup.task, setup.fingerprint) != (self.setup.task, self.setup.fingerprint):
            stream = replace(stream, tally=0.0)
        if stream.received and setup.keep.rule != self.setup.keep.rule:
            stream = replace(stream, scores=policy.keys(stream, len(stream.ids)))
        stream = replace(policy, setup=setup).inform(stream, received)
        self.setup = setup
        self.stream, report = stream.reported(clock, len(setup.task.classes), summed=summed)
        self._save(before, {}, True)
        return report

    def _begin_again(self, policy: BufferPolicy) -> None:
        """With other classes, the queues are rebuilt from the buffer and from the examples that waited."""
        before, columns, labels = self.stream, policy.setup.task.columns, self._store.gold()
        held = [Example(self._store.inputs(at, columns), labels.get(at)) for at in before.ids.tolist()]
        self.setup = policy.setup
        examples, unknown = self._by_class([*held, *self._store.waiting(columns)])
        ids = before.seen + 1 + np.arange(len(examples))
        self.stream = policy.admit(StreamState(seen=before.seen), ids, self._given(examples))
        stayed = {at: examples[at - before.seen - 1] for at in self.stream.ids.tolist()}
        self._save(before, stayed, True, self._newest(unknown))

    def _by_class(self, examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
        """Those that the task can use, and those of classes that it lacks."""
        class_of = class_finder(self.setup.task)
        usable = [each for each in examples if each.label is None or class_of(each.label)]
        return usable, [each for each in examples if each.label is not None and not class_of(each.label)]

    def _given(self, examples: Sequence[Example]) -> np.ndarray:
        task, class_of = self.setup.task, class_finder(self.setup.task)
        labels = [-1 if each.label is None else task.target(class_of(each.label)) for each in examples]
        return np.array(labels, np.int64)

    def _newest(self, waiting: list[Example]) -> list[Example]:
        return waiting[-(self._own.stream.capacity or 0) :]

    def _within_capacity(self, setup: ClientConfig) -> ClientConfig:
        if setup.keep.rule == "all" or setup.keep.gradient == "exact":
            refusal = "unlimited storage and the exact gradient exist only in emulation; remove them"
            raise RefusalError(refusal)
        capacity = min(each.stream.capacity or 0 for each in (setup, self._own))
        return setup.model_copy(update={"stream": setup.stream.model_copy(update={"capacity": capacity})})

    def _save(
        self, before: StreamState, new: dict[int, Example], with_model: bool, waiting: Waiting | None = None
    ) -> None:
        arrays = replace(self.stream, received={}).arrays() | {"spread": self._spread}
        notes = {_STATE: Payload({}, arrays).to_bytes()}
        if with_model:
            setup = self.setup.model_dump(exclude_none=True)
            notes[_RECEIVED] = Payload(setup, self.stream.received).to_bytes()
        gone = np.setdiff1d(before.ids, self.stream.ids).tolist()
        self._store.swap(self.setup.task.columns, new, gone, notes, waiting)


def _no_spread(task: Task) -> np.ndarray:
    return np.zeros((3, channels_of(task).shape[0]))


def _same_channels(first: Task, second: Task) -> bool:
    return (first.categories, first.scale) == (second.categories, second.scale)
