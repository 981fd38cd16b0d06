"""The page's slow work, a step at a time: encoding rows, and refitting the head as labels come."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, takewhile

import numpy as np

from fewfed.common.data.examples import FOLDS
from fewfed.common.seeds import generator, seed_of
from fewfed.common.stats.doubt import held_out_probabilities, name_logits
from fewfed.common.stats.measures import Estimate
from fewfed.deploy.labelling.head import Head, fit_head, phrases_of
from fewfed.deploy.labelling.labels import Labels
from fewfed.deploy.labelling.order import Sample
from fewfed.deploy.labelling.rows import Rows

MOST_ENCODED = 20_000  # of more rows, a random sample is offered, and the rest can be searched for
FEWEST_CHECKS = 5
_FIRST_ROWS, _BLOCK = 192, 32
_SAMPLE_ROWS, _SAMPLE_MARKS = 2048, 128  # a sample is drawn again after so many answers
_MOST_FITTED = 2048  # labels
_FEWEST_TO_DOUBT = 12
_DOUBTFUL = 0.25  # a label's held-out probability, as a share of the likeliest class's
_LEVEL_GAIN = 0.005

Answers = tuple[tuple[int, str], ...]  # keys and labels


@dataclass(frozen=True)
class Fitted:
    """What some labels have taught."""

    labels: Labels = field(default_factory=Labels)
    head: Head | None = None
    doubt: dict[int, float] = field(default_factory=dict)  # of the guess for each row of the sample
    checks: int = 0  # labels in the random sample
    estimate: Estimate | None = None
    doubtful: dict[int, str] = field(default_factory=dict)  # better classes, the likeliest mistakes first
    idle_labels: int = 0  # so many of the newest have added next to nothing


class Learner:
    """One thread calls `step`. Others may read the attributes, and add to `wanted` and `unusable`."""

    def __init__(self, rows: Rows, seed: int = 0) -> None:
        self._rows, self._seed = rows, seed
        self.order = sorted(rows.keys, key=lambda key: seed_of(seed, key))  # random, and the same next time
        self.features: dict[int, np.ndarray] = {}
        self.wanted: set[int] = set()  # to be encoded first
        self.unusable: set[int] = set()
        self.sample: Sample | None = None
        self.fitted = Fitted()
        self.passed, self.total = 0, min(len(self.order), MOST_ENCODED)  # of `order`
        self._drawn_at = 0, 0  # rows passed and marks made, when the sample was drawn
        self._stale, self._refit_at = False, 0.0
        self._name = lru_cache(2048)(lambda phrase: rows.embed_names([phrase]))
        self._earlier_head = lru_cache(1)(self._head)

    def is_current(self, labels: Labels) -> bool:
        return not self._stale and self.fitted.labels == labels

    def step(self, labels: Labels) -> bool:
        """False if there was nothing to do."""
        encoding = self.passed < self.total
        if self.passed < min(_FIRST_ROWS, self.total):
            self._encode_next()
        elif self._needs_sample(labels):
            self._draw(labels)
        elif lacking := self._lacking([*self.wanted]):
            self._encode(lacking)
        elif not self.is_current(labels) and not (encoding and time.monotonic() < self._refit_at):
            self._refit(labels)
        elif encoding:
            self._encode_next()
        else:
            return False
        return True

    def _lacking(self, keys: Sequence[int]) -> list[int]:
        return [key for key in keys if key not in self.features and key not in self.unusable][:_BLOCK]

    def _encode_next(self) -> None:
        block = self.order[self.passed : min(self.total, self.passed + _BLOCK)]
        self._encode(self._lacking(block))
        self.passed += len(block)

    def _encode(self, keys: Sequence[int]) -> None:
        self.features.update(found := self._rows.embed(keys))
        self.unusable.update(key for key in keys if key not in found)

    def _needs_sample(self, labels: Labels) -> bool:
        passed, marks = self._drawn_at
        grown = passed < self.passed and (self.passed >= 2 * passed or self.passed == self.total)
        return grown or abs(len(labels.marks) - marks) >= _SAMPLE_MARKS

    def _draw(self, labels: Labels) -> None:
        """Labelled rows are in it, so that the next ones are unlike them."""
        newest = (key for key in reversed([*labels.marks]) if key in self.features)
        known = list(islice(newest, _SAMPLE_ROWS // 4))
        free = [key for key in self.order[: self.passed] if key in self.features and key not in labels.marks]
        drawn = generator(self._seed, len(labels.marks)).permutation(len(free))[: _SAMPLE_ROWS - len(known)]
        keys = [*known, *(free[at] for at in drawn)]
        self.sample = Sample(keys, self._stacked(keys)) if keys else None
        self._drawn_at, self._stale = (self.passed, len(labels.marks)), True

    def _stacked(self, keys: Sequence[int]) -> np.ndarray:
        return np.stack([self.features[key] for key in keys])

    def _refit(self, labels: Labels) -> None:
        given, marks = labels.given, labels.marks
        keys = [key for key in reversed(self.order) if key in given and marks[key].origin == "data"]
        keys = [*keys, *(key for key in given if marks[key].origin != "data")][-_MOST_FITTED:]
        if self._lacking(keys):
            self.wanted.update(keys)
            return
        started, answers = time.monotonic(), tuple((key, given[key]) for key in keys if key in self.features)
        head = self.sample and self._head(labels.classes, answers)
        self.fitted = self._assessed(labels, head, answers) if head else Fitted(labels)
        self._stale, self._refit_at = False, 2 * time.monotonic() - started  # encoding gets as long

    def _head(self, classes: tuple[str, ...], answers: Answers) -> Head | None:
        assert self.sample
        if len(classes) < 2:
            return None
        numbers = {name: number for number, name in enumerate(classes)}
        gold = {key: numbers[label] for key, label in answers}
        keys = [*gold, *(key for key in self.sample.keys if key not in gold)]
        folds = np.array([seed_of("fold", key) % FOLDS if key in gold else 0 for key in keys])
        given = np.array([gold.get(key, -1) for key in keys])
        return fit_head(classes, self._names(classes), self._stacked(keys), given, folds)

    def _names(self, classes: Sequence[str]) -> np.ndarray:
        return np.concatenate([self._name(phrase) for phrase in phrases_of(classes)])

    def _doubtful(self, labels: Labels, head: Head, answers: Answers) -> dict[int, str]:
        """As `fewfed audit` ranks them, if the head disagrees too. A class needs three labels."""
        if len(answers) < _FEWEST_TO_DOUBT:
            return {}
        classes, (keys, given) = labels.classes, zip(*answers, strict=True)
        features, names = self._stacked(keys), self._names(classes)
        gold = np.array([*map(classes.index, given)])
        priors = [name_logits(features, names)] if names.size else []
        chances = held_out_probabilities(features, gold, len(classes), priors)
        own, best = chances[np.arange(len(gold)), gold], chances.argmax(axis=1)
        return {
            keys[at]: classes[best[at]]
            for at in np.argsort(own)
            if own[at] < _DOUBTFUL * chances[at, best[at]]
            and head.held_out[at].argmax() != gold[at]
            and labels.counts[given[at]] > 2
            and not labels.marks[keys[at]].confirmed
        }

    def _assessed(self, labels: Labels, head: Head, answers: Answers) -> Fitted:
        """Only a random sample of the rows scores the head, since the others were picked."""
        assert self.sample
        chances = head.probabilities(features := self._stacked(self.sample.keys))
        second, first = np.sort(chances, axis=1)[:, -2:].T
        guesses, drawn = zip(answers, head.held_out.argmax(axis=1), strict=True), self._drawn(labels)
        hits = [head.classes[at] == label for (key, label), at in guesses if key in drawn]
        rate = sum(hits) / max(1, len(hits))
        return Fitted(
            labels,
            head,
            dict(zip(self.sample.keys, (1 - first + second).tolist(), strict=True)),
            len(hits),
            Estimate.of(rate, len(hits)) if len(hits) >= FEWEST_CHECKS else None,
            self._doubtful(labels, head, answers),
            self._idle_labels(labels, answers, features, chances),
        )

    def _drawn(self, labels: Labels) -> set[int]:
        """The random order, as far as it has been answered.

        A row there counts even if it had been picked or labelled before its turn. Otherwise the draws would
        lack the hard rows that picking takes away.
        """
        marks, order = labels.marks, self.order
        answered = takewhile(lambda key: key in marks or key in self.unusable, order)
        draws = (at + 1 for at, key in enumerate(order) if key in marks and marks[key].origin == "random")
        return {*answered, *order[: max(draws, default=0)]}

    def _idle_labels(
        self, labels: Labels, answers: Answers, features: np.ndarray, chances: np.ndarray
    ) -> int:
        """The newest third or so, if the head expects nearly as many hits from its guesses without them.

        That is a mean over the whole sample, so it is far steadier than a change in the estimate.
        """
        earlier = answers[: 2 * len(answers) // 3 // 8 * 8]
        classes = len(labels.classes)
        if len(earlier) < max(32, 4 * classes) or len({label for _, label in earlier}) < classes:
            return 0
        head = self._earlier_head(labels.classes, earlier)
        assert head
        before = chances[np.arange(len(chances)), head.probabilities(features).argmax(axis=1)]
        return (len(answers) - len(earlier)) * bool((chances.max(axis=1) - before).mean() < _LEVEL_GAIN)
