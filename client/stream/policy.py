"""A stream's state on a device, and how arrivals and the server's news change it."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace

import numpy as np

from fewfed.client.label.threshold import thresholds_from
from fewfed.client.stream.buffer import survivors
from fewfed.client.stream.rules import WINDOW, Rule, outliers
from fewfed.client.stream.scoring import SampleScorer
from fewfed.common import rules
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.models.features import Features
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.payload import Arrays
from fewfed.common.seeds import generator

_MEMORY_ROUNDS = 200  # of the measured velocities, so that they follow a drift


@dataclass(frozen=True)
class Stream:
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
    chances: np.ndarray | float = (
        0.0  # summed by class over the arrivals that a model saw, halved at each report
    )
    confidence: float = 0.0  # their highest, likewise
    news: Arrays = field(default_factory=dict)  # the last model received, with any `direction` and `quotas`

    @property
    def status(self) -> float | None:
        """(FL)²'s learning status, of the latest arrivals."""
        return min(1.0, self.confidence / float(np.sum(self.chances))) if self.confidence else None

    def arrays(self) -> Arrays:
        own = {
            each.name: np.asarray(getattr(self, each.name)) for each in fields(self) if each.name != "news"
        }
        news = {f"news.{name}": array for name, array in self.news.items()}
        return {f"stream.{name}": array for name, array in (own | news).items()}

    @classmethod
    def among(cls, arrays: Arrays) -> "Stream":
        def under(prefix: str) -> dict:
            return {
                name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)
            }

        own = {
            name: each if each.ndim else each.item()
            for name, each in under("stream.").items()
            if "." not in name
        }
        return cls(**own, news=under("stream.news."))

    def reported(self, clock: int, classes: int) -> tuple["Stream", Arrays]:
        """Arrivals per round by class, and their mean gradient if there were any."""
        elapsed = max(0, clock - self.clock)
        rounds, fade = self.rounds + elapsed, np.exp(-elapsed / _MEMORY_ROUNDS)
        report = {"velocities": np.zeros(classes) + self.counts / max(rounds, 1e-9)}
        if self.summed:
            report["gradient"] = np.asarray(self.gradient / self.summed, np.float32)
        faded = replace(
            self, clock=clock, counts=self.counts * fade, rounds=rounds * fade, gradient=0.0, summed=0
        )
        return replace(faded, chances=self.chances / 2, confidence=self.confidence / 2), report


@dataclass(frozen=True)
class BufferPolicy:
    """Each method leaves the classifier holding the stream's model."""

    name: str
    setup: ClientConfig
    classifier: Classifier
    examples: Callable[[np.ndarray], Features]  # by id

    def admit(self, stream: Stream, ids: np.ndarray, given: np.ndarray) -> Stream:
        """Judge arrivals under the last model received. `given` has each one's class, or -1."""
        if not stream.news:
            return self._sampled(stream, ids, given)
        rule, valuing = self._rule(stream), self.setup.keep.rule == "valuable"
        labels, scores = given, self.keys(stream, len(ids)) if rule.random else np.zeros(len(ids))
        if rule.score or valuing or (given.min() < 0 and self.setup.label.rule != "none"):
            scored = self.scorer(stream)(self.examples(ids), given, summed=valuing)
            labels, scores = scored.labels, rule.score(scored) if rule.score else scores
            stream = replace(
                stream,
                chances=stream.chances + scored.chances.sum(axis=0, dtype=float),
                confidence=stream.confidence + float(scored.chances.max(axis=1).sum()),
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

    def inform(self, stream: Stream, news: Arrays) -> Stream:
        """Take in the server's model, direction and quotas, and judge the buffer afresh."""
        first, stream = not stream.news, replace(stream, news=news)
        rule, scorer = self._rule(stream), self.scorer(stream)
        held = {name: getattr(stream, name) for name in ("ids", "labels", "gold", "scores")}
        if not (rule.score or rule.random):
            held["scores"] = np.zeros(len(stream.ids))  # in place of a first sample's keys
        if len(stream.ids) and (rule.score or not stream.gold.all()):
            given = np.where(stream.gold, stream.labels, -1)
            # A pseudo label that was once sure enough stays. Those sampled with no model have yet to be.
            scored = (scorer if first else replace(scorer, threshold=0))(self.examples(stream.ids), given)
            held |= {
                "labels": scored.labels,
                "scores": rule.score(scored) if rule.score else held["scores"],
            }
        return self._trimmed(stream, {name: array[held["labels"] >= 0] for name, array in held.items()})

    def scorer(self, stream: Stream) -> SampleScorer:
        self.classifier.load(stream.news)
        label = self.setup.label
        threshold: float | np.ndarray = np.inf if label.rule == "none" else label.threshold
        if label.rule == "adaptive-threshold" and stream.status:
            threshold = thresholds_from(stream.status, np.asarray(stream.chances))
        head_only = self.setup.keep.gradient == "head"
        return SampleScorer(self.classifier, stream.news, stream.news.get("direction"), head_only, threshold)

    def _rule(self, stream: Stream) -> Rule:
        """Until the server has a direction to value by, a uniform sample is the best guess."""
        blind = self.setup.keep.rule == "valuable" and "direction" not in stream.news
        return rules.rule("keep", "reservoir" if blind else self.setup.keep.rule)

    def keys(self, stream: Stream, count: int) -> np.ndarray:
        return generator(self.setup.seed, self.name, "keep", stream.seen).random(count)

    def _sampled(self, stream: Stream, ids: np.ndarray, given: np.ndarray) -> Stream:
        """With no model yet: a uniform sample. The first model labels those that have no label."""
        gold, classes = given >= 0, len(self.setup.task.classes)
        arrivals = {"ids": ids, "labels": given * gold, "gold": gold, "scores": self.keys(stream, len(ids))}
        stream = replace(stream, counts=stream.counts + np.bincount(given[gold], minlength=classes))
        return self._joined(stream, arrivals, gold | (self.setup.label.rule != "none"))

    def _joined(self, stream: Stream, arrivals: Arrays, wanted: np.ndarray) -> Stream:
        held = {name: np.concatenate([getattr(stream, name), new[wanted]]) for name, new in arrivals.items()}
        return self._trimmed(replace(stream, seen=stream.seen + len(wanted)), held)

    def _trimmed(self, stream: Stream, held: Arrays) -> Stream:
        if self.setup.keep.rule == "all":
            kept = np.unique(held["ids"], return_index=True)[1]
        else:
            capacity, quotas = self.setup.stream.capacity or 0, stream.news.get("quotas")
            kept = survivors(held["labels"], held["scores"], held["gold"], capacity, quotas)
        return replace(stream, **{name: array[kept] for name, array in held.items()})  # type: ignore[arg-type]
