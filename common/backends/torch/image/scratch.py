"""A built-in network as an image classifier."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewfed.common.backends.torch.batches import Batch
from fewfed.common.backends.torch.image.views import viewed
from fewfed.common.backends.torch.scratch import Network, Sample
from fewfed.common.data.examples import Inputs
from fewfed.common.data.pictures import noise_picture, pixels_of
from fewfed.common.models.source import NETWORK_SIDE, Source
from fewfed.common.portable.networks import IMAGE_BODIES
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View


class ImageNetwork(Network):
    def __init__(self, source: Source, task: Task, tune: Tune, seed: int) -> None:
        super().__init__(source, task, tune, seed, IMAGE_BODIES[source.name], (3, NETWORK_SIDE, NETWORK_SIDE))

    def encode(self, inputs: Inputs) -> Sample:
        return Sample(pixels_of(inputs[0], NETWORK_SIDE, self.source.reading))

    def collate(
        self, items: Sequence[Sample], frozen: Tensor | None, view: View, random: np.random.Generator
    ) -> Batch:
        pixels = viewed(np.stack([item.values for item in items]), view, random, flip=self.task.flip)
        return Batch(items, torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2) / 64.0 - 2)

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        settings, head = super().export(folder)
        scale = np.array([[128], [64]], np.float32) / 255  # as in `collate`
        return settings | {"side": NETWORK_SIDE, "reading": asdict(self.source.reading)}, head | {
            "input_scale": scale
        }

    def noise(self) -> Inputs:
        return (noise_picture(),)
