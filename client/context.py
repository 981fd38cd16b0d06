"""One request's view of a device: its examples under the server's model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fewfed.client.keep.pool import kept_count, kept_positions
from fewfed.client.storage.store import Labels, Store
from fewfed.common.data.examples import HELD_OUT_FOLDS, Inputs, fold_of
from fewfed.common.errors import InputError, RefusalError
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import Features
from fewfed.common.models.ref import ModelRef
from fewfed.common.portable.head import softmax
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.payload import Arrays

if TYPE_CHECKING:
    from fewfed.client.stream.live import LiveStream
    from fewfed.common.backends.torch.classifier import Classifier


@dataclass
class RequestContext:
    name: str
    setup: ClientConfig
    model: Arrays
    snapshot: Arrays  # replaced, never changed in place, when the device's learning state changes
    encoder: Encoder  # which holds `model`
    load: Callable[..., Encoder]  # another one, by its `ModelRef`
    store: Store
    cache: FeatureCache
    shared_cache: bool
    random: np.random.Generator
    callback: ProgressCallback
    live: "LiveStream | None" = None
    buffered: bool = True  # whether a replayed stream hides what the device would not really have

    @property
    def classifier(self) -> "Classifier":
        """The encoder, for a handler that needs gradients."""
        try:
            return self.encoder.for_training()
        except InputError:
            raise RefusalError("its model cannot be trained by gradients; use the method moments") from None

    def under(self, ref: ModelRef, model: Arrays) -> "RequestContext":
        """The same examples under another model."""
        encoder = self.load(ref)
        encoder.load(model)
        return replace(self, encoder=encoder, model=model)

    def unbuffered(self) -> "RequestContext":
        return replace(self, buffered=False)

    @cached_property
    def labels(self) -> Labels:
        """Read once, since examples may be fed while a request lasts."""
        return Labels.of(self.store, self.setup.task, self.setup.reserved)

    @cached_property
    def _gold(self) -> dict[int, str]:
        gold = self.labels.gold
        return gold if self._buffer is None else {at: gold[at] for at in self._buffer.tolist() if at in gold}

    @property
    def _buffer(self) -> np.ndarray | None:
        replayed = self.setup.stream.capacity and not self.live and self.buffered
        return np.unique(self.snapshot.get("stream.ids", np.empty(0, np.int64))) if replayed else None

    @cached_property
    def gold_ids(self) -> np.ndarray:
        return np.array(list(self._gold), np.int64)

    @cached_property
    def gold_labels(self) -> np.ndarray:
        task = self.setup.task
        return np.array(list(map(task.target, self._gold.values())), float if task.range else np.int64)

    @cached_property
    def gold_folds(self) -> np.ndarray:
        return np.array([fold_of(text, self.setup.seed) for text in self._texts(self.gold_ids)], np.int64)

    def fitted(self, hold_out: bool) -> np.ndarray:
        """Positions of the gold examples to learn from."""
        return np.flatnonzero(self.gold_folds >= (HELD_OUT_FOLDS if hold_out else 0))

    @cached_property
    def gold(self) -> Features:
        return self.features(self.gold_ids)

    @cached_property
    def pool_ids(self) -> np.ndarray:
        """The unlabelled examples that this device considers. The filter runs once, when first needed."""
        if "kept_ids" in self.snapshot:
            return self.snapshot["kept_ids"]
        ids = np.union1d(self.store.pool(), np.array(self.labels.blank, np.int64))
        ids = ids if self._buffer is None else np.intersect1d(ids, self._buffer)
        if kept_count(len(ids), self.setup.keep) < len(ids):
            with self.callback.phase("filter"):
                ids = ids[kept_positions(self._vectors(ids), len(ids), self.setup.keep)]
            self.snapshot = self.snapshot | {"kept_ids": ids}
        return ids

    @cached_property
    def pool(self) -> Features:
        """A slow device passes over as much of it as there is time for."""
        return self.features(self.pool_ids, stop_at_deadline=True)

    def logits(self, features: Features, **options: Any) -> np.ndarray:
        """The server's model on every example. The options are those of `Features.outputs`."""
        return features.logits(self.model, random=self.random, **options)

    def probabilities(self, features: Features, **options: Any) -> np.ndarray:
        return softmax(self.logits(features, **options))

    def features(self, ids: np.ndarray, *, at_once: bool = False, stop_at_deadline: bool = False) -> Features:
        """`at_once` reads them now, before an arrival can evict one."""
        texts = self._texts(ids)[:] if at_once else self._texts(ids)
        options = {"shared_cache": self.shared_cache, "stop_at_deadline": stop_at_deadline}
        return Features(self.encoder, texts, self.setup.precision, self.cache, self.callback, **options)

    def variants(self, ids: np.ndarray, count: int) -> list[Inputs]:
        return self.classifier.variants(self._texts(ids)[:], count, self.random) if count else []

    def uncached(self, examples: Sequence[Inputs]) -> Features:
        """For what is made from examples: in the cache it would outlast their deletion."""
        return Features(self.encoder, examples, self.setup.precision, callback=self.callback)

    def _texts(self, ids: np.ndarray) -> Sequence[Inputs]:
        return self.store.texts(ids, self.setup.task.columns)

    def _vectors(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        if (ref := ModelRef.of_filter(self.setup)) is None:
            return self.encoder.vectors(self.features(ids))
        encoder = self.load(ref, keep=False)
        outputs = Features(encoder, self._texts(ids), self.setup.precision, callback=self.callback).outputs()
        return (vector for block in outputs for vector in block.features)
