"""A model adapted to one owner's labels, and whether that helps on labels that it has not seen."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from itertools import compress
from operator import add

import numpy as np

from fewfed.common.data.examples import Example, Inputs
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import Features
from fewfed.common.models.saved import finite
from fewfed.common.portable.head import apply_head, softmax
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Personal, Update
from fewfed.common.stats.logistic import correction

FEWEST_LABELS = 4
_FEWEST_OF_A_CLASS = 2  # one to learn from while another is held out
_FOLDS = 4
_ENOUGH_HELD_OUT = 100  # after so many, further folds cost more than they tell
_PENALTIES = 0.3, 0.05, 0.005

Way = Callable[[Sequence[Example]], Arrays]  # from an owner's labels to their model


@dataclass(frozen=True)
class Comparison:
    held_out: int = 0
    before: int = 0  # of those, right under the run's model
    after: int = 0
    changed: int = 0  # right under one of the two alone

    @classmethod
    def of(cls, before: np.ndarray, after: np.ndarray) -> "Comparison":
        """From whether each model got each label right."""
        return cls(len(before), int(before.sum()), int(after.sum()), int((before != after).sum()))

    def __add__(self, other: "Comparison") -> "Comparison":
        return Comparison(*map(add, astuple(self), astuple(other)))

    @property
    def clear(self) -> bool:
        """Whether the difference is two standard errors or more."""
        return (self.after - self.before) ** 2 >= 4 * self.changed > 0

    @property
    def helped(self) -> bool:
        return self.clear and self.after > self.before


@dataclass(frozen=True)
class Verdict:
    way: Way
    evidence: Comparison
    adapted: bool  # whether that way's model is the one to keep


def brier_scores(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Of each label, and 2 at worst. They tell apart models that get the same few labels right."""
    with np.errstate(invalid="ignore"):
        gaps = softmax(logits) - np.eye(logits.shape[-1])[labels]
    return np.nan_to_num((gaps**2).sum(axis=-1), nan=2)


def _hits(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return (logits.argmax(axis=1) == labels) & np.isfinite(logits).all(axis=1)


@dataclass(frozen=True)
class Personaliser:
    """It adapts closed-form heads alone, in numpy."""

    encoder: Encoder
    model: Arrays
    trained: Update  # as the run was, which decides how it adapts
    settings: Personal
    precision: str
    cache: FeatureCache
    callback: ProgressCallback = field(default_factory=ProgressCallback)
    others: Sequence[Encoder] = ()  # the members that follow `encoder` in an ensemble
    _known: dict[Inputs, list[tuple[np.ndarray, np.ndarray]]] = field(default_factory=dict)

    def loosened(self) -> "Personaliser":
        """The one to use: one that can try gradients too, if there are weights to tune."""
        if self.others or not self.encoder.shapes:
            return self
        from fewfed.client.update.personal import Tuner

        return Tuner(**vars(replace(self, encoder=self.encoder.for_training()))).loosened()

    def ways(self) -> list[Way]:
        """Those that change the model least come first."""
        return [partial(self._corrected, penalty) for penalty in _PENALTIES]

    def chosen(self, examples: Sequence[Example]) -> tuple[Arrays, Verdict]:
        """The adapted model if the verdict is for it, and otherwise the run's own."""
        verdict = self._verdict(examples)
        return verdict.way(examples) if verdict.adapted else self.model, verdict

    def tried(self, support: Sequence[Example], query: Sequence[Example]) -> tuple[Comparison, bool]:
        """Adapted whatever the evidence; and whether `chosen` would have kept that model."""
        verdict, labels = self._verdict(support), np.array(self._labels(query))
        hits = [_hits(self._predicted(model, query), labels) for model in (self.model, verdict.way(support))]
        return Comparison.of(*hits), verdict.adapted

    def _verdict(self, examples: Sequence[Example]) -> Verdict:
        """With labels of every class adapting seldom harms, so it need only do no worse on them.

        Held-out labels cannot show harm to a class that they lack. Then only the mildest way is tried, and
        its gain must be clear.
        """
        # A row's twin in another fold would vouch for it.
        distinct, ways = list({example.inputs: example for example in examples}.values()), self.ways()
        if len(distinct) < FEWEST_LABELS:
            return Verdict(ways[0], Comparison(), adapted=False)
        counts = np.bincount(self._labels(distinct), minlength=len(self.encoder.task.classes))
        way, evidence = self._cross_validated(distinct, ways if counts.all() else ways[:1])
        harmless = counts.min() >= _FEWEST_OF_A_CLASS and evidence.after >= evidence.before
        return Verdict(way, evidence, adapted=evidence.helped or bool(harmless))

    def _cross_validated(self, examples: Sequence[Example], ways: Sequence[Way]) -> tuple[Way, Comparison]:
        """Each fold counts under the way that the others choose, or the best of several would flatter."""
        folds = self._folds(examples)
        before, after, errors = list[np.ndarray](), list[list[np.ndarray]](), list[np.ndarray]()
        for fold in np.unique(folds):
            support, query = (list(compress(examples, side)) for side in (folds != fold, folds == fold))
            if sum(map(len, before)) < _ENOUGH_HELD_OUT:
                labels = np.array(self._labels(query))
                logits = np.array([self._predicted(way(support), query) for way in ways])
                before.append(_hits(self._predicted(self.model, query), labels))
                after.append([_hits(each, labels) for each in logits])
                errors.append(brier_scores(logits, labels).sum(axis=1))
        total = Comparison()
        for at, own in enumerate(after):
            # A fold that is alone has so many labels that its own choice hardly flatters it.
            others = [*errors[:at], *errors[at + 1 :]] or errors
            total += Comparison.of(before[at], own[np.sum(others, axis=0).argmin()])
        return ways[np.sum(errors, axis=0).argmin()], total

    def _folds(self, examples: Sequence[Example]) -> np.ndarray:
        """A fold is a stretch of each class in the order given, since neighbouring rows may be near twins."""
        labels, folds = np.array(self._labels(examples)), np.zeros(len(examples), int)
        for turn, label in enumerate(np.unique(labels)):
            members = labels == label
            folds[members] = (np.arange(members.sum()) * _FOLDS // members.sum() + turn) % _FOLDS
        return folds

    def _corrected(self, penalty: float, examples: Sequence[Example]) -> Arrays:
        model, outputs = Parameters(self.model), self._outputs(examples)
        heads = [model.member(at).head for at in range(len(outputs))]
        inputs = [_head_inputs(head, features) for head, (_, features) in zip(heads, outputs, strict=True)]
        labels = np.array(self._labels(examples))
        trust, weights, bias = correction(self._logits(model, outputs), inputs, labels, penalty)
        for head, weight in zip(heads, weights, strict=True):
            head["prompt_weight"] = trust * head.get("prompt_weight", np.ones(1))
            head["head_weight"] = trust * head.get("head_weight", 0) + weight
            head["head_bias"] = trust * head.get("head_bias", 0) + bias / len(heads)
        return model.with_heads(heads)

    def _predicted(self, model: Arrays, examples: Sequence[Example]) -> np.ndarray:
        """Logits, which are not finite if tuning has diverged."""
        if model["weights"] is self.model["weights"]:
            return self._logits(Parameters(model), self._outputs(examples))
        self.encoder.load(model)
        return self._features(examples).logits(model)

    def _outputs(self, examples: Sequence[Example]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each member's own logits and its features, under the run's weights. A row is read once."""
        fresh = list({each.inputs: each for each in examples if each.inputs not in self._known}.values())
        for at, encoder in enumerate([self.encoder, *self.others] if fresh else []):
            encoder.load(Parameters(self.model).member(at))
            blocks = self._features(fresh, encoder).outputs(cache_outputs=True)
            rows = (row for block in blocks for row in zip(block.logits, block.features, strict=True))
            for example, row in zip(fresh, rows, strict=True):
                self._known.setdefault(example.inputs, []).append(row)
        members = zip(*(self._known[example.inputs] for example in examples), strict=True)
        return [(np.array([row[0] for row in own]), np.array([row[1] for row in own])) for own in members]

    @staticmethod
    def _logits(model: Parameters, outputs: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        return finite(np.sum([apply_head(model.member(at), *own) for at, own in enumerate(outputs)], axis=0))

    def _features(self, examples: Sequence[Example], member: Encoder | None = None) -> Features:
        inputs, encoder = [example.inputs for example in examples], member or self.encoder
        return Features(encoder, inputs, self.precision, self.cache, self.callback, shared_cache=True)

    def _labels(self, examples: Sequence[Example]) -> list[int]:
        return [self.encoder.task.classes.index(str(example.label)) for example in examples]


def _head_inputs(head: Arrays, features: np.ndarray) -> np.ndarray:
    """What its `head_weight` acts on."""
    if "head_projection" not in head:
        return features.astype(float)
    basis = {name: head[name] for name in ("head_centre", "head_projection")}
    width = basis["head_projection"].shape[1]
    return apply_head(basis | {"head_weight": np.eye(width)}, np.zeros(width), features)
