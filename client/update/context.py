"""One spell of local training, as a loss sees it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fewfed.common.backends.torch import batches
from fewfed.common.backends.torch.batches import MOST_TOKEN_LAYERS, Batch, in_parts
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.models.features import Features
from fewfed.common.portable.head import apply_head
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Update, View

Weights = Mapping[str, Tensor]  # stand-ins for the trainable tensors, by name


@dataclass(frozen=True)
class Labelled:
    features: Features
    position: int
    label: float  # a class's position, or a number
    weight: float = 1.0
    sure: bool = False  # a pseudo label of high confidence
    taught: np.ndarray | None = None  # a teacher's logits


@dataclass(frozen=True)
class Part:
    """As much of a batch as fits in memory."""

    batch: Batch
    labels: Tensor
    weights: Tensor
    sure: Tensor


@dataclass(frozen=True)
class TrainContext:
    classifier: Classifier
    examples: Sequence[Labelled]
    update: Update
    random: np.random.Generator
    received: Arrays = field(default_factory=dict)  # the server's model, and whatever came with it
    memory: Arrays = field(default_factory=dict)  # what this device kept from when it last trained
    gold: bool = False  # no example has a pseudo label
    rate_factor: float = 1.0

    def spans(self, examples: Sequence[Labelled]) -> Iterator[Sequence[Labelled]]:
        """Runs of a batch that fit in memory."""
        items = [example.features.item(example.position) for example in examples]
        return (examples[span] for span in in_parts(items, MOST_TOKEN_LAYERS // self.classifier.tuned_depth))

    def whole(self, examples: Sequence[Labelled], view: View | None = None) -> Part:
        """In a fresh view: the recipe's, unless another is named."""
        prepared = [batches.prepared(example.features, example.position) for example in examples]
        batch = batches.batch(examples[0].features, prepared, view or self.update.view, self.random)
        columns = zip(*((each.label, float(each.weight), each.sure) for each in examples), strict=True)
        return Part(batch, *(torch.tensor(column, device=self.classifier.device) for column in columns))

    def parts(self, examples: Sequence[Labelled], view: View | None = None) -> Iterator[Part]:
        return (self.whole(span, view) for span in self.spans(examples))

    def outputs(self, batch: Batch, weights: Weights | None = None) -> tuple[Tensor, Tensor]:
        """Logits and features, under other `weights` if given. The classifier's own are not touched."""
        with self.precision():
            if weights is None:
                logits, features = self.classifier(*batch)
            else:
                logits, features = torch.func.functional_call(self.classifier, dict(weights), tuple(batch))
        return self.headed(logits, features), features

    def headed(self, logits: Tensor, features: Tensor) -> Tensor:
        return apply_head(self.received, logits, features).float()

    def seed_dropout(self, seed: int | None = None) -> int:
        """With a new seed, or with one that it returned before, to repeat that dropout."""
        seed = int(self.random.integers(2**63)) if seed is None else seed
        # `torch.manual_seed` takes milliseconds to note down its caller for accelerators that are not there.
        (torch.default_generator if self.classifier.device.type == "cpu" else torch).manual_seed(seed)
        return seed

    def precision(self) -> AbstractContextManager[object]:
        return self.classifier.autocast(self.examples[0].features.precision)


def episode_of(examples: Sequence[Labelled], shots: int) -> tuple[list[Labelled], list[Labelled]]:
    """Support and query. The support has up to `shots` of each class, and at most half of its examples."""
    counts = Counter(each.label for each in examples)
    room = {label: min(shots, count // 2) for label, count in counts.items()}
    support: list[Labelled] = []
    query: list[Labelled] = []
    for example in examples:
        (support if room[example.label] > 0 else query).append(example)
        room[example.label] -= 1
    return support, query


def unskewed(training: TrainContext, shares: np.ndarray) -> TrainContext:
    """Given the fleet's class `shares`, the device's own are added to the logits, so it need not learn them.

    On a device of one class the gradient is then tiny but still all one way, and AdamW would scale it up to
    a full step. So the rate also falls with the variety of its labels.
    """
    if not shares.size:
        return training
    labels, weights = zip(*((int(each.label), each.weight) for each in training.examples), strict=True)
    counts = np.bincount(labels, weights, len(shares))
    own, bias = counts / counts.sum(), np.log((counts / shares + 1) / (counts.sum() + 1))
    variety = np.clip((1 - own @ own) / (1 - shares @ shares), 0, 1)
    examples = [it if it.taught is None else replace(it, taught=it.taught + bias) for it in training.examples]
    received = Parameters(training.received).with_bias(bias)
    rate_factor = training.rate_factor * float(variety) ** 0.5
    return replace(training, examples=examples, received=received, rate_factor=rate_factor)
