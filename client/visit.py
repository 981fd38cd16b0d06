"""One request's view of a device: its examples under the server's model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fewfed.client.store import Store, StoredTexts
from fewfed.common.cache import Cache
from fewfed.common.features import Features, Precision, Watcher
from fewfed.common.head import apply_head
from fewfed.common.messages import Arrays
from fewfed.common.recipe.setup import Setup
from fewfed.common.text.classifier import TextClassifier


@dataclass
class Visit:
    setup: Setup
    fields: dict[str, Any]
    arrays: Arrays
    snapshot: Arrays  # a verb that changes the device's learning state replaces this
    classifier: TextClassifier
    store: Store
    cache: Cache
    shared_cache: bool
    random: np.random.Generator
    watcher: Watcher

    @cached_property
    def gold_labels(self) -> np.ndarray:
        classes = self.setup.task.classes
        return np.array([classes.index(label) for label in self.store.gold().values()], np.int64)

    @cached_property
    def gold(self) -> Features:
        return self._features(np.array(list(self.store.gold()), np.int64))

    @cached_property
    def pool_ids(self) -> np.ndarray:
        return self.store.pool()

    @cached_property
    def pool(self) -> Features:
        return self._features(self.pool_ids)

    def logits(self, features: Features) -> torch.Tensor:
        """The server's model on every text: [texts, classes]."""
        blocks = [apply_head(self.arrays, block.logits, block.features) for block in features.outputs()]
        return torch.cat(blocks) if blocks else torch.empty(0, len(self.setup.task.classes))

    def _features(self, ids: np.ndarray) -> Features:
        texts = StoredTexts(self.store, ids, self.setup.task.columns)
        precision = Precision.on_device(self.setup.precision, self.classifier.device)
        return Features(
            self.classifier, texts, precision, self.cache, self.watcher, shared_cache=self.shared_cache
        )
