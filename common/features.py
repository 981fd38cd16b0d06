"""A classifier's passes over a fixed list of texts, with the frozen layers run once per text.

A matrix product's last bits depend on its batch. So texts go through the frozen layers in fixed blocks, a
cache miss recomputes its whole block, and a first pass is rounded as the cache would round it.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fewfed.common.cache import Cache
from fewfed.common.data.examples import Inputs
from fewfed.common.text.classifier import TextClassifier
from fewfed.common.text.tokens import Tokens

_BLOCK_TEXTS = 16
SCORING_TOKENS = 1024  # at once; a block of long texts goes in parts

# bf16 kernels are compiled per shape, and packed batches seldom repeat one. Left alone, torch would keep
# hundreds of megabytes of them.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "24")
os.environ.setdefault("LRU_CACHE_CAPACITY", "24")


@dataclass(frozen=True)
class Precision:
    bf16: bool  # of matrix products
    stored: type[np.float16] | type[np.float32]

    @classmethod
    def on_device(cls, setting: str, device: torch.device) -> "Precision":
        return cls(setting == "bf16" or (setting == "auto" and _has_bf16(device)), np.float16)

    def applied(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bf16)


EXACT = Precision(bf16=False, stored=np.float32)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


class Watcher:
    """Told how a pass is going. This one ignores it."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    def advance(self, done: int, total: int) -> None:
        """May raise, to cancel the pass."""


@dataclass(frozen=True)
class Outputs:
    start: int  # the position of the block's first text
    logits: Tensor  # [texts, classes]
    features: Tensor  # [texts, width]


class Features:
    def __init__(
        self,
        classifier: TextClassifier,
        texts: Sequence[Inputs],
        precision: Precision = EXACT,
        cache: Cache | None = None,
        watcher: Watcher | None = None,
        *,
        shared_cache: bool = False,
    ) -> None:
        """A shared cache holds parts of other runs' blocks, so there a miss computes only what is missing."""
        self.classifier, self._texts, self._precision = classifier, texts, precision
        self._cache, self._shared_cache, self._watcher = cache, shared_cache, watcher or Watcher()
        self._space = f"{classifier.source.fingerprint} {classifier.encoder.cut} {precision}"

    def __len__(self) -> int:
        return len(self._texts)

    def outputs(self, *, remember: bool = False) -> Iterator[Outputs]:
        """Every text under the current weights, a block at a time. `remember` caches these too, first."""
        classifier, classes = self.classifier, len(self.classifier.task.classes)
        space = None
        if remember:
            weights = hashlib.sha256(classifier.weights().data).hexdigest()
            space = f"{self._space} {classifier.task.labels} {classifier.tune} {weights}"

        @torch.no_grad()
        def score(batch: list[Tokens]) -> list[bytes]:
            frozen = self._frozen(batch)
            parts = [self._forward(batch[part], frozen[part]) for part in in_parts(batch, SCORING_TOKENS)]
            return [row.tobytes() for part in parts for row in torch.cat(part, dim=1).cpu().numpy()]

        for start in range(0, len(self), _BLOCK_TEXTS):
            block = self._block(start)
            stored = self._cached(space, block, score, urgent=True) if space else score(block)
            rows = torch.tensor(np.stack([np.frombuffer(row, np.float32) for row in stored]))
            self._watcher.advance(start + len(block), len(self))
            yield Outputs(start, rows[:, :classes], rows[:, classes:])

    def vectors(self) -> Iterator[np.ndarray]:
        """One per text: the mean of the frozen layers' output, or its features where nothing is frozen."""
        if not self.classifier.encoder.cut:
            yield from (vector for block in self.outputs() for vector in block.features.numpy())
            return
        for start in range(0, len(self), _BLOCK_TEXTS):
            block = self._block(start)
            for text, frozen in zip(block, self._frozen(block), strict=True):
                yield (
                    np.frombuffer(frozen, self._precision.stored)
                    .reshape(len(text.ids), -1)
                    .mean(0, np.float32)
                )
            self._watcher.advance(start + len(block), len(self))

    def prepared(self, position: int) -> "Prepared":
        """One text, ready for `forward`."""
        tokens = self.classifier.text.encode(self._texts[position])
        if not self.classifier.encoder.cut:
            return Prepared(tokens, b"")
        key = _key(self._space, tokens)
        if self._cache and (found := self._cache.get([key])):
            return Prepared(tokens, found[key])
        offset = position % _BLOCK_TEXTS
        frozen = self._frozen(self._block(position - offset))[offset]
        if self._cache and not self._cache.get([key]):
            self._cache.put({key: frozen}, urgent=True)  # or each epoch would pay for the whole block
        return Prepared(tokens, frozen)

    def forward(self, texts: Sequence["Prepared"]) -> tuple[Tensor, Tensor]:
        return self._forward([text.tokens for text in texts], [text.frozen for text in texts])

    def _forward(self, batch: list[Tokens], frozen: list[bytes]) -> tuple[Tensor, Tensor]:
        classifier, hidden = self.classifier, None
        if classifier.encoder.cut:
            values = torch.from_numpy(np.frombuffer(bytearray().join(frozen), self._precision.stored))
            hidden = values.to(classifier.device).float().view(sum(len(text.ids) for text in batch), -1)
        with self._precision.applied(classifier.device):
            return classifier(batch, hidden)

    def _block(self, start: int) -> list[Tokens]:
        return [self.classifier.text.encode(text) for text in self._texts[start : start + _BLOCK_TEXTS]]

    def _frozen(self, block: list[Tokens]) -> list[bytes]:
        def compute(batch: list[Tokens]) -> list[bytes]:
            with self._watcher.phase("first_pass"), self._precision.applied(self.classifier.device):
                texts = (
                    text
                    for part in in_parts(batch, SCORING_TOKENS)
                    for text in self.classifier.frozen(batch[part])
                )
                return [text.cpu().numpy().astype(self._precision.stored).tobytes() for text in texts]

        return self._cached(self._space, block, compute) if self.classifier.encoder.cut else []

    def _cached(
        self,
        space: str,
        block: list[Tokens],
        compute: Callable[[list[Tokens]], list[bytes]],
        *,
        urgent: bool = False,
    ) -> list[bytes]:
        if self._cache is None:
            return compute(block)
        keys = [_key(space, text) for text in block]
        found = self._cache.get(keys)
        if missing := [at for at, key in enumerate(keys) if key not in found]:
            wanted = missing if self._shared_cache else list(range(len(block)))
            computed = zip(wanted, compute([block[at] for at in wanted]), strict=True)
            fresh = {keys[at]: value for at, value in computed if at in missing}
            self._cache.put(fresh, urgent=urgent)
            found |= fresh
        return [found[key] for key in keys]


@dataclass(frozen=True)
class Prepared:
    tokens: Tokens
    frozen: bytes


def in_parts(batch: Sequence[Tokens], most_tokens: int) -> Iterator[slice]:
    """Runs of texts with at most so many tokens, or of one longer text."""
    start = tokens = 0
    for at, text in enumerate(batch):
        if at > start and tokens + len(text.ids) > most_tokens:
            yield slice(start, at)
            start, tokens = at, 0
        tokens += len(text.ids)
    yield slice(start, len(batch))


def _key(space: str, text: Tokens) -> bytes:
    return hashlib.blake2b(f"{space} {text}".encode(), digest_size=16).digest()
