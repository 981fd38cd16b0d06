"""A stream's state on a device, and how arrivals and the server's updates change it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING

import numpy as np

from fewfed.client.label.rules import thresholds_from
from fewfed.client.stream.rules import WINDOW, Rule, outliers
from fewfed.common import rules
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import Features
from fewfed.common.portable.head import apply_head, softmax
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.ode import FEWEST_ARRIVALS, Arrivals
from fewfed.common.protocol.payload import Arrays
from fewfed.common.seeds import generator

if TYPE_CHECKING:
    from fewfed.client.stream.scoring import SampleScorer

_MEMORY_ROUNDS = 200  # of the measured velocities, so that they follow a drift
_STORED = {"probabilities": "chances"}
_TALLIED = "tallied"  # among what a `Tally` brings
_OF_TALLY = _TALLIED, "weights"  # what decides its features


@dataclass(frozen=True)
class StreamState:
    ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # the buffer, in order of arrival
    labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    gold: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    scores: np.ndarray = field(default_factory=lambda: np.empty(0, float))
    recent: np.ndarray = field(default_factory=lambda: np.empty(0, float))  # scores of the latest arrivals
    seen: int = 0
    clock: int = 0  # the server's round at the last report
    counts: np.ndarray | float = 0.0  # arrivals by class, fading with time
    rounds: float = 0.0  # over which they came, fading likewise
    gradient: np.ndarray | float = 0.0  # summed over the arrivals since the last report
    summed: int = 0
    probabilities: np.ndarray | float = 0.0  # summed by class over arrivals, and halved at each report
    confidence: float = 0.0  # their highest, likewise
    tally: np.ndarray | float = 0.0  # as in `Tallied`
    closed_tally: np.ndarray | float = 0.0  # the one that the latest request gets
    received: Arrays = field(default_factory=dict)  # the last model, with any `direction` and `quotas`

    @property
    def judging(self) -> bool:
        """If not, the buffer is a uniform sample, and its unlabelled examples have no pseudo labels."""
        return bool(self.received) and _TALLIED not in self.received

    @property
    def status(self) -> float | None:
        """(FL)²'s learning status, of the latest arrivals."""
        return min(1.0, self.confidence / float(np.sum(self.probabilities))) if self.confidence else None

    def arrays(self) -> Arrays:
        """Under the names that devices have stored them by."""
        values = {name: each for name, each in vars(self).items() if name != "received"}
        own = {_STORED.get(name, name): np.asarray(each) for name, each in values.items()}
        own |= {f"news.{name}": array for name, array in self.received.items()}
        return {f"stream.{name}": array for name, array in own.items()}

    @classmethod
    def among(cls, arrays: Arrays) -> "StreamState":
        keys = {each.name: f"stream.{_STORED.get(each.name, each.name)}" for each in fields(cls)}
        stored = {name: arrays[key] for name, key in keys.items() if key in arrays}
        own: dict = {name: each if each.ndim else each.item() for name, each in stored.items()}
        parts = (name.partition("stream.news.") for name in arrays)
        return cls(**own, received={name: arrays[prefix + name] for _, prefix, name in parts if prefix})

    def reported(self, clock: int, classes: int, *, summed: bool = False) -> tuple["StreamState", Arrivals]:
        elapsed = max(0, clock - self.clock)
        rounds, fade = self.rounds + elapsed, np.exp(-elapsed / _MEMORY_ROUNDS)
        velocities = np.zeros(classes) + self.counts / max(rounds, 1e-9)
        gradient = np.asarray(self.gradient / max(self.summed, 1), np.float32)
        faded = replace(self, counts=self.counts * fade, rounds=rounds * fade)
        faded = replace(faded, probabilities=self.probabilities / 2, confidence=self.confidence / 2)
        if summed and self.summed < FEWEST_ARRIVALS:
            return replace(faded, clock=clock), Arrivals(velocities=velocities)
        report = Arrivals(velocities=velocities, gradient=gradient)
        return replace(faded, clock=clock, gradient=0.0, summed=0), report


@dataclass(frozen=True)
class BufferPolicy:
    """Each method leaves the encoder holding the stream's model."""

    name: str
    setup: ClientConfig
    encoder: Encoder
    examples: Callable[[np.ndarray], Features]  # by id

    def admit(self, stream: StreamState, ids: np.ndarray, given: np.ndarray) -> StreamState:
        """Judge arrivals under the last model received. `given` has each one's class, or -1."""
        if not stream.judging:
            return self._sampled(self._tallied(stream, ids, given), ids, given)
        rule, valuing = self._rule(stream), self.setup.keep.rule == "valuable"
        labels, scores = given, self.keys(stream, len(ids)) if rule.random else np.zeros(len(ids))
        if rule.score or valuing or (given.min() < 0 and self.setup.label.rule != "none"):
            scored = self.scorer(stream)(self.examples(ids), given, summed=valuing)
            labels, scores = scored.labels, rule.score(scored) if rule.score else scores
            stream = replace(
                stream,
                probabilities=stream.probabilities + scored.probabilities.sum(axis=0, dtype=float),
                confidence=stream.confidence + float(scored.probabilities.max(axis=1).sum()),
            )
            if valuing:
                summed = stream.summed + int((labels >= 0).sum())
                stream = replace(stream, gradient=stream.gradient + scored.gradient, summed=summed)
        wanted = labels >= 0
        counts = stream.counts + np.bincount(labels[wanted], minlength=len(self.setup.task.classes))
        if rule.outlier_quantile:
            wanted &= ~outliers(scores, stream.recent, rule.outlier_quantile)
            stream = replace(stream, recent=np.concatenate([stream.recent, scores])[-WINDOW:])
        arrivals = {"ids": ids, "labels": labels, "gold": given >= 0, "scores": scores}
        return self._joined(replace(stream, counts=counts), arrivals, wanted)

    def inform(self, stream: StreamState, received: Arrays) -> StreamState:
        """Take in the server's model, direction and quotas, and judge the buffer afresh."""
        same = all(np.array_equal(stream.received.get(key, []), received.get(key, [])) for key in _OF_TALLY)
        tally = stream.tally if same else 0.0
        due = isinstance(tally, np.ndarray) and tally[0, :, -1].sum() > FEWEST_ARRIVALS - 0.5
        first, tallies = not stream.judging, (0.0, tally) if due else (tally, 0.0)
        stream = replace(stream, received=received, tally=tallies[0], closed_tally=tallies[1])
        if not stream.judging:
            return stream if first else replace(stream, scores=self.keys(stream, len(stream.ids)))
        rule, scorer = self._rule(stream), self.scorer(stream)
        held = {name: getattr(stream, name) for name in ("ids", "labels", "gold", "scores")}
        if not (rule.score or rule.random):
            held["scores"] = np.zeros(len(stream.ids))  # in place of a first sample's keys
        if len(stream.ids) and (rule.score or not stream.gold.all()):
            given = np.where(stream.gold, stream.labels, -1)
            # A pseudo label that was once sure enough stays. Those sampled with no model have yet to be.
            scored = (scorer if first else replace(scorer, threshold=0))(self.examples(stream.ids), given)
            held |= {"labels": scored.labels, "scores": rule.score(scored) if rule.score else held["scores"]}
        return self._trimmed(stream, {name: array[held["labels"] >= 0] for name, array in held.items()})

    def scorer(self, stream: StreamState) -> "SampleScorer":
        from fewfed.client.stream.scoring import SampleScorer  # which needs torch

        self.encoder.load(stream.received)
        label = self.setup.label
        threshold: float | np.ndarray = np.inf if label.rule == "none" else label.threshold
        if label.rule == "adaptive-threshold" and stream.status:
            threshold = thresholds_from(stream.status, np.asarray(stream.probabilities))
        head_only, direction = self.setup.keep.gradient == "head", stream.received.get("direction")
        return SampleScorer(self.encoder.for_training(), stream.received, direction, head_only, threshold)

    def _rule(self, stream: StreamState) -> Rule:
        """Until the server has a direction to value by, a uniform sample is the best guess."""
        blind = self.setup.keep.rule == "valuable" and "direction" not in stream.received
        return rules.rule("keep", "reservoir" if blind else self.setup.keep.rule)

    def keys(self, stream: StreamState, count: int) -> np.ndarray:
        return generator(self.setup.seed, self.name, "keep", stream.seen).random(count)

    def _tallied(self, stream: StreamState, ids: np.ndarray, given: np.ndarray) -> StreamState:
        """With no head, only gold labels count. One that the buffer has room for is counted there."""
        model, gold, room = stream.received, given >= 0, (self.setup.stream.capacity or 0) - stream.gold.sum()
        wanted = np.flatnonzero(np.where(gold, gold.cumsum() > room, "head_weight" in model))
        if not (model and len(wanted)):
            return stream
        self.encoder.load(model)
        depths, width, tally = model[_TALLIED].tolist(), self.encoder.feature_width, stream.tally
        for block in self.examples(ids[wanted]).at_depths(depths).outputs(cache_outputs=True):
            labels = softmax(apply_head(model, block.logits, block.features[:, :width]))
            own = given[wanted[block.start :][: len(labels)]]
            labels[own >= 0] = np.eye(labels.shape[1])[own[own >= 0]]
            rows = np.insert(block.features.reshape(len(labels), -1, width), width, 1, axis=2)
            tally = tally + labels.T @ rows.swapaxes(0, 1)
        return replace(stream, tally=tally)

    def _sampled(self, stream: StreamState, ids: np.ndarray, given: np.ndarray) -> StreamState:
        """With no model yet: a uniform sample. The first model labels those that have no label."""
        gold, classes = given >= 0, len(self.setup.task.classes)
        arrivals = {"ids": ids, "labels": given * gold, "gold": gold, "scores": self.keys(stream, len(ids))}
        stream = replace(stream, counts=stream.counts + np.bincount(given[gold], minlength=classes))
        return self._joined(stream, arrivals, gold | (self.setup.label.rule != "none"))

    def _joined(self, stream: StreamState, arrivals: Arrays, wanted: np.ndarray) -> StreamState:
        held = {name: np.concatenate([getattr(stream, name), new[wanted]]) for name, new in arrivals.items()}
        return self._trimmed(replace(stream, seen=stream.seen + len(wanted)), held)

    def _trimmed(self, stream: StreamState, held: Arrays) -> StreamState:
        if self.setup.keep.rule == "all":
            kept = np.unique(held["ids"], return_index=True)[1]
        else:
            capacity, quotas = self.setup.stream.capacity or 0, stream.received.get("quotas")
            kept = survivors(held["labels"], held["scores"], held["gold"], capacity, quotas)
        return replace(stream, **{name: array[kept] for name, array in held.items()})  # type: ignore[arg-type]


def survivors(
    labels: np.ndarray, scores: np.ndarray, gold: np.ndarray, capacity: int, quotas: np.ndarray | None
) -> np.ndarray:
    """Positions to keep, among examples in order of arrival: the highest scores, in each class's own queue.

    Among equals the newest stays. No gold example gives way to a pseudo-labelled one, whatever the quotas.
    """
    ranked = np.lexsort((np.arange(len(scores)), scores, gold))[::-1]
    if quotas is not None:
        places = np.empty(len(ranked), int)
        for label in np.unique(labels):
            members = labels[ranked] == label
            places[members] = np.arange(members.sum())
        within = places < quotas[labels[ranked]]
        queued, surplus = ranked[within], ranked[~within & gold[ranked]]
        pseudo = queued[~gold[queued]]
        surplus = surplus[: len(pseudo)]  # only what pseudo labels would otherwise displace
        ranked = np.concatenate([queued[gold[queued]], surplus, pseudo[: len(pseudo) - len(surplus)]])
    return np.sort(ranked[:capacity])
