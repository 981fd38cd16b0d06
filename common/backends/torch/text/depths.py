"""One pass through a text model, read at several depths."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from fewfed.common.backends.torch.batches import SCORING_TOKENS, in_parts
from fewfed.common.data.examples import Inputs
from fewfed.common.models.encoder import Embedded, Encoder

if TYPE_CHECKING:
    from fewfed.common.backends.torch.text.classifier import TextClassifier


class Depths(Encoder):
    """Its features are those of the classifier cut to each of `depths`, side by side, the deepest first."""

    def __init__(self, classifier: "TextClassifier", depths: Sequence[int]) -> None:
        super().__init__(classifier.source, classifier.task, classifier.tune)
        self._classifier, self._depths = classifier, list(depths)
        self.feature_width = len(depths) * classifier.feature_width

    def embed(self, rows: Sequence[Inputs], precision: str) -> Embedded:
        classifier, items = self._classifier, list(map(self._classifier.encode, rows))
        with classifier.autocast(precision):
            parts = [classifier.at_depths(items[at], self._depths) for at in in_parts(items, SCORING_TOKENS)]
        logits, features = (torch.cat(each).float().cpu().numpy() for each in zip(*parts, strict=True))
        return features, logits

    def weights(self) -> np.ndarray:
        return self._classifier.weights()

    def cache_space(self, precision: str) -> str:
        return f"{self._classifier.cache_space(precision)} {self._depths}"
