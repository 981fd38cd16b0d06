"""The seam between fewfed and whatever runs a model: rows go in, and numpy features come out."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fewfed.common.data.examples import Inputs
from fewfed.common.data.numbers import channels_of
from fewfed.common.data.pictures import noise_picture
from fewfed.common.errors import InputError
from fewfed.common.models.source import Source
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View

if TYPE_CHECKING:
    from fewfed.common.backends.torch.classifier import Classifier
    from fewfed.common.models.features import Features

Embedded = tuple[np.ndarray, np.ndarray | None]  # features [rows, width], and any prior's logits


@dataclass
class Counter:
    flops: int = 0


class Encoder:
    """A back end sets `feature_width`, and gives `embed`. The defaults suit a frozen model.

    Trainable tensors travel as one flat float32 vector, a model's `weights`, which may be empty.
    """

    feature_width: int
    block = 16  # rows that are scored together
    fast = True  # False for a model that its back end has no optimised path for
    tuned_depth = 1  # layers that gradients would pass through
    label_tokens: Sequence[int] = ()  # of a prompt's label words, in the order of their biases

    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__()
        self.source, self.task, self.tune, self.work = source, task, tune, Counter()

    def encode(self, inputs: Inputs) -> Any:
        """What `Features.item` keeps of a row, for a back end that reads it many times: its tokens, say."""
        return inputs

    def embed(self, rows: Sequence[Inputs], precision: str) -> Embedded:
        """Adds its operations to `work`."""
        raise NotImplementedError

    def unscaled(self, rows: Sequence[Inputs], *, logs: bool = False) -> np.ndarray:
        """Of numbers: [channels, values], which the model's `input_scale` describes, or its `input_logs`."""
        return np.hstack(list(map(channels_of(self.task).values, rows)))

    def noise(self) -> Inputs:
        """A fixed, meaningless row. To a category, a list of numbers is an unknown word."""
        task = self.task
        if task.kind == "numbers":
            values = np.random.default_rng(0).standard_normal((len(task.columns), task.length or 1))
            return tuple(map(str, values.tolist()))
        return (noise_picture(),) if task.kind == "image" else ("of to the and in",) * len(task.columns)

    def score(
        self, rows: "Features", block: Sequence[int], view: View, random: np.random.Generator
    ) -> Embedded:
        """`embed`, within a pass. A back end may cache its lower layers there, and augment its inputs."""
        return self.embed([rows.examples[at] for at in block], rows.precision)

    def vectors(self, rows: "Features") -> Iterator[np.ndarray]:
        """One a row, by which to tell whether two rows are alike."""
        return (vector for block in rows.outputs() for vector in block.features)

    def side_by_side(self, depths: Sequence[int]) -> "Encoder":
        """Its features are those of this model cut to each of `depths`, which begin with its own."""
        raise NotImplementedError

    def cache_space(self, precision: str) -> str:
        """Equal for two encoders only if they compute the same from the same weights."""
        return f"{self.source.fingerprint} {self.source.reading} {self.source.backend} {precision}"

    def for_training(self) -> "Classifier":
        """The same model, with gradients."""
        backend = self.source.backend
        raise InputError(f"A model on {backend} cannot be trained by gradients. Use the method moments.")

    def use_threads(self, count: int) -> None:
        """For the calling thread's later work."""

    def flops_per_row(self, rows: Sequence[Inputs]) -> tuple[float, float, float]:
        """Of the layers that run once, of each pass above them, and of a training step there."""
        before = self.work.flops
        self.embed(rows, "auto")
        return (self.work.flops - before) / len(rows), 0, 0

    @property
    def frozen_bytes(self) -> int:
        """Of weights that never change, which one machine's workers can share."""
        return 0

    def worker_bytes(self, batch: int) -> int:
        """An upper estimate of a worker's memory, where it trains on batches of this size."""
        return 100_000_000 + self.frozen_bytes

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        """Write the body, and return the settings and head's arrays that `portable.model.Model` reads."""
        raise InputError(f"A model on {self.source.backend} has no export in this format. Use fewfed.load.")

    def load(self, model: Arrays) -> None:
        """Take what it needs of a model's arrays."""

    def loaded(self) -> Arrays:
        """What `load` would need to restore it."""
        return {"weights": self.weights()}

    def weights(self) -> np.ndarray:
        return np.empty(0, np.float32)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the flat vector's parts, in order, by our own names."""
        return {}

    def own_name(self, name: str) -> str:
        """From any version's name for a tensor, or from ours."""
        return name

    def named(self, weights: np.ndarray) -> Arrays:
        """Views of a flat vector, by our own names."""
        parts = np.split(weights, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return dict(zip(self.shapes, map(np.reshape, parts, self.shapes.values()), strict=True))

    @property
    def layout(self) -> str:
        """Equal for two encoders only if each can read the other's flat vector."""
        return hashlib.sha256(str(self.shapes).encode()).hexdigest()[:16]
