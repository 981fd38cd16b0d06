"""A pretrained ViT, DINOv2 or ResNet under a new head, with its frozen layers cached."""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fewfed.common.backends.torch import loading
from fewfed.common.backends.torch.batches import Batch
from fewfed.common.backends.torch.classifier import Classifier, counted
from fewfed.common.backends.torch.image.views import viewed
from fewfed.common.data.examples import Inputs
from fewfed.common.data.pictures import pixels_of
from fewfed.common.errors import InputError
from fewfed.common.models.declared import PROCESSOR, side_of
from fewfed.common.models.source import Source, public_name
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import Task, Tune, View

_FAMILIES = ("dinov2", "vit", "resnet")
_KEPT_POSITIONS = 0.5  # in a strong view of cached features
# The kit for a TX2 has transformers 5.5, which names these families' parts differently.
_ATTENTION = {
    r"attention\.attention\.query": "attention.q_proj",
    r"attention\.attention\.key": "attention.k_proj",
    r"attention\.attention\.value": "attention.v_proj",
    r"attention\.output\.dense": "attention.o_proj",
}
_VIT = {r"encoder\.layer\.": "layers.", r"intermediate\.dense": "mlp.fc1", r"output\.dense": "mlp.fc2"}
_RENAMED = {"dinov2": _ATTENTION, "vit": _ATTENTION | _VIT}


@dataclass(frozen=True)
class Picture:
    stored: str  # decoded only if the cache lacks it
    length: int


class ImageClassifier(Classifier):
    """Features are a transformer's class token beside its mean patch, or a ResNet's mean position."""

    def __init__(self, source: Source, task: Task, tune: Tune) -> None:
        super().__init__(source, task, tune)
        self._side, self._mean, self._spread = _preprocessing(source)
        self.model = loading.load_pretrained(source, masked=False)
        self.family = self.model.config.model_type
        self._convolutional = self.family == "resnet"
        if self._convolutional:
            self._layers = [layer for stage in self.model.encoder.stages for layer in stage.layers]
        else:
            self._layers = loading.find_layers(self.model)
        loading.choose_trainable(self.model, self._layers, tune)
        self.cut = loading.frozen_depth(tune, len(self._layers))
        self.tuned_depth = len(self._layers) - self.cut

        blank = torch.zeros(1, 3, self._side, self._side)
        hidden, self._frozen_flops = counted(self._lower, blank) if self.cut else (blank, 0)
        features, self._tuned_flops = counted(self._upper, hidden)
        self._frozen_shape, self.frozen_width = hidden.shape[1:], hidden.shape[-1]
        self.feature_width = features.shape[1]
        self._add_head()
        self._settle()

    def encode(self, inputs: Inputs) -> Picture:
        return Picture(inputs[0], (self._side // 14) ** 2)

    @torch.no_grad()
    def frozen(self, items: Sequence[Picture]) -> list[Tensor]:
        self.work.flops += len(items) * self._frozen_flops
        return list(self._lower(self._normalised(self._pixels(items))).flatten(1, -2))

    def collate(
        self, items: Sequence[Picture], frozen: Tensor | None, view: View, random: np.random.Generator
    ) -> Batch:
        """Views of cached features spare the frozen layers: a strong one hides half of the positions."""
        if frozen is None:
            pixels = viewed(self._pixels(items), view, random, flip=self.task.flip)
            return Batch(items, self._normalised(pixels))
        hidden = frozen.view(len(items), *self._frozen_shape)
        if view != "strong":
            return Batch(items, hidden)
        probabilities = torch.tensor(random.random(hidden.shape[:-1]), device=self.device)
        if self._convolutional:
            return Batch(items, hidden * (probabilities < _KEPT_POSITIONS)[..., None] / _KEPT_POSITIONS)
        probabilities[:, 0] = -1  # the class token stays, and stays first
        kept = probabilities.argsort(dim=1)[:, : 1 + int(_KEPT_POSITIONS * hidden.shape[1])]
        return Batch(items, hidden.take_along_dim(kept[..., None], dim=1))

    def forward(self, items: Sequence[Picture], tensor: Tensor | None) -> tuple[Tensor, Tensor]:
        assert tensor is not None
        passes = {"head": 1, "all": 3}.get(self.tune.rule, 2) if torch.is_grad_enabled() else 1
        present = tensor[0].numel() / self._frozen_shape.numel()
        self.work.flops += round(len(items) * self._tuned_flops * passes * present)
        return self._under_head(self._upper(tensor))

    def export(self, folder: Path) -> tuple[dict[str, Any], Arrays]:
        loading.save_stock(self.model, folder)
        shutil.copyfile(self.source.folder / PROCESSOR, folder / PROCESSOR)
        scale = torch.stack([self._mean, self._spread]).numpy()
        settings = {"side": self._side, "reading": asdict(self.source.reading)}
        return settings, super().export(folder)[1] | {"input_scale": scale}

    def own_name(self, name: str) -> str:
        for theirs, ours in _RENAMED.get(self.family, {}).items():
            name = re.sub(theirs, ours, name)
        return name

    def _pixels(self, items: Sequence[Picture]) -> np.ndarray:
        return np.stack([pixels_of(item.stored, self._side, self.source.reading) for item in items])

    def _normalised(self, pixels: np.ndarray) -> Tensor:
        scaled = (torch.from_numpy(pixels) / 255 - self._mean) / self._spread
        return scaled.to(self.device).permute(0, 3, 1, 2)

    def _lower(self, pixels: Tensor) -> Tensor:
        """With channels last, in both families."""
        hidden = self.model.embedder(pixels) if self._convolutional else self.model.embeddings(pixels)
        hidden = nn.Sequential(*self._layers[: self.cut])(hidden)
        return hidden.movedim(1, -1) if self._convolutional else hidden

    def _upper(self, hidden: Tensor) -> Tensor:
        hidden, tuned = hidden if self.cut else self._lower(hidden), nn.Sequential(*self._layers[self.cut :])
        if self._convolutional:
            return tuned(hidden.movedim(-1, 1)).mean(dim=(2, 3))
        tokens = self.model.layernorm(tuned(hidden))
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)


def _preprocessing(source: Source) -> tuple[Any, ...]:
    """The side, mean and spread that the model was trained with."""
    with suppress(OSError, KeyError, ValueError):
        family = json.loads((source.folder / "config.json").read_bytes())["model_type"]
        settings: Any = json.loads((source.folder / PROCESSOR).read_bytes())
        if family in _FAMILIES:
            return side_of(settings), *(torch.tensor(settings[key]) for key in ("image_mean", "image_std"))
    raise InputError(
        f"The data holds images, and {public_name(source.name)} is not a DINOv2, ViT or ResNet model "
        "with its preprocessor_config.json. Choose one such as facebook/dinov2-small, or the built-in lenet."
    )
