"""A classifier's passes over a fixed list of examples, with the frozen layers run once for each.

A matrix product's last bits depend on its batch. So examples go through the frozen layers in fixed blocks, a
cache miss recomputes its whole block, and a first pass is rounded as the cache would round it.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fewfed.common.backends.torch.classifier import Batch, Classifier, Item
from fewfed.common.data.examples import Inputs, tag_of
from fewfed.common.models.cache import Cache, Entry
from fewfed.common.recipe.schema import View

SCORING_TOKENS = 1024  # at once; a block of long examples goes in parts
# Activations kept for the backward pass grow with tokens times tuned layers. Larger batches go in parts.
MOST_TOKEN_LAYERS = 2048
_ENCODED_ITEMS = 1024  # kept in memory, so that a small pool is decoded once for all its epochs
_PASS_TIME = 0.45  # of what a request allows, since training may follow
_NO_CHANCE = np.random.default_rng(0)  # for the view "none", which draws nothing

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


class ProgressCallback:
    """Told how a pass is going. This one ignores it."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    def advance(self, done: int, total: int) -> None:
        """May raise, to cancel the pass."""

    def time_spent(self) -> float:
        """As a share of the time allowed."""
        return 0.0


@dataclass(frozen=True)
class Outputs:
    start: int  # the position of the block's first example
    logits: Tensor  # [examples, classes]
    features: Tensor  # [examples, width]


@dataclass(frozen=True)
class Prepared:
    item: Item
    frozen: bytes


class Features:
    def __init__(
        self,
        classifier: Classifier,
        examples: Sequence[Inputs],
        precision: Precision = EXACT,
        cache: Cache | None = None,
        callback: ProgressCallback | None = None,
        *,
        shared_cache: bool = False,
        stop_at_deadline: bool = False,
    ) -> None:
        """A shared cache holds parts of other runs' blocks, so there a miss computes only what is missing.

        If `stop_at_deadline`, `outputs` stops early when time is short.
        """
        self._examples, self._stop_at_deadline = examples, stop_at_deadline
        self.classifier, self.precision, self._count = classifier, precision, len(examples)
        self._cache, self._shared_cache, self._callback = cache, shared_cache, callback or ProgressCallback()
        self._space = (
            f"{classifier.source.fingerprint} {classifier.source.reading} {classifier.cut} {precision}"
        )
        self.item = lru_cache(_ENCODED_ITEMS)(lambda at: classifier.encode(examples[at]))
        self._last_block: tuple[int, list[bytes]] = -1, []  # for `prepared`, where there is no cache

    def __len__(self) -> int:
        return self._count

    def outputs(
        self, *, cache_outputs: bool = False, view: View = "none", random: np.random.Generator = _NO_CHANCE
    ) -> Iterator[Outputs]:
        """Every example under the current weights, a block at a time."""
        classifier, classes = self.classifier, self.classifier.task.outputs
        space = None
        if cache_outputs and view == "none" and classifier.source.pretrained:
            weights = hashlib.sha256(classifier.weights().data).hexdigest()
            task = classifier.task.model_dump(exclude={"label_column", "renamed"})
            space = f"{self._space} {task} {classifier.tune} {weights}"

        @torch.no_grad()
        def score(positions: Sequence[int]) -> list[bytes]:
            items = list(map(self.item, positions))
            prepared = list(map(Prepared, items, self._frozen(positions)))
            batches = (self.batch(prepared[part], view, random) for part in in_parts(items, SCORING_TOKENS))
            with self.precision.applied(classifier.device):
                parts = [torch.cat(classifier(*batch), dim=1) for batch in batches]
            return [row.tobytes() for part in parts for row in part.cpu().numpy()]

        for start in range(0, len(self), classifier.block):
            block = self._block(start)
            # Found by their inputs, so that a later pass need not even encode them.
            keys = [_key(space, self._examples[at]) for at in block] if space else []
            stored = self._cached(keys, block, score, urgent=True) if space else score(block)
            rows = torch.frombuffer(bytearray().join(stored), dtype=torch.float32).view(len(block), -1)
            self._callback.advance(start + len(block), len(self))
            yield Outputs(start, rows[:, :classes], rows[:, classes:])
            if self._stop_at_deadline and self._callback.time_spent() > _PASS_TIME:
                return

    def vectors(self) -> Iterator[np.ndarray]:
        """One per example: the mean of the frozen layers' output, or its features where nothing is frozen."""
        if not self.classifier.cut:
            yield from (vector for block in self.outputs() for vector in block.features.numpy())
            return
        for start in range(0, len(self), self.classifier.block):
            block = self._block(start)
            for frozen in self._frozen(block):
                values = np.frombuffer(frozen, self.precision.stored)
                yield values.reshape(-1, self.classifier.frozen_width).mean(0, np.float32)
            self._callback.advance(start + len(block), len(self))

    def prepared(self, position: int) -> Prepared:
        """One example, ready for `batch`."""
        item = self.item(position)
        if not self.classifier.cut:
            return Prepared(item, b"")
        key = _key(self._space, item)
        if self._cache and (found := self._cache.get([key])):
            return Prepared(item, found[key])
        offset = position % self.classifier.block
        if self._last_block[0] != position - offset:
            self._last_block = position - offset, self._frozen(self._block(position - offset))
        frozen = self._last_block[1][offset]
        if self._cache and not self._cache.get([key]):
            # Or each epoch would pay for the whole block.
            self._cache.put([Entry(key, frozen, tag_of(self._examples[position]))], urgent=True)
        return Prepared(item, frozen)

    def batch(
        self, examples: Sequence[Prepared], view: View = "none", random: np.random.Generator = _NO_CHANCE
    ) -> Batch:
        classifier, hidden = self.classifier, None
        if classifier.cut:
            values = np.frombuffer(bytearray().join(each.frozen for each in examples), self.precision.stored)
            hidden = torch.from_numpy(values).to(classifier.device).float().view(-1, classifier.frozen_width)
        return classifier.collate([each.item for each in examples], hidden, view, random)

    def _block(self, start: int) -> range:
        return range(start, min(len(self), start + self.classifier.block))

    def _frozen(self, block: Sequence[int]) -> list[bytes]:
        def compute(positions: Sequence[int]) -> list[bytes]:
            items = list(map(self.item, positions))
            with self._callback.phase("first_pass"), self.precision.applied(self.classifier.device):
                outputs = (
                    output
                    for part in in_parts(items, SCORING_TOKENS)
                    for output in self.classifier.frozen(items[part])
                )
                return [
                    each.float().cpu().numpy().astype(self.precision.stored).tobytes() for each in outputs
                ]

        if not self.classifier.cut:
            return [b""] * len(block)
        return self._cached([_key(self._space, self.item(at)) for at in block], block, compute)

    def _cached(
        self,
        keys: Sequence[bytes],
        block: Sequence[int],
        compute: Callable[[Sequence[int]], list[bytes]],
        *,
        urgent: bool = False,
    ) -> list[bytes]:
        if self._cache is None:
            return compute(block)
        found = self._cache.get(keys)
        if missing := [at for at, key in enumerate(keys) if key not in found]:
            wanted = missing if self._shared_cache else list(range(len(block)))
            computed = zip(wanted, compute([block[at] for at in wanted]), strict=True)
            fresh = {
                keys[at]: Entry(keys[at], value, tag_of(self._examples[block[at]]))
                for at, value in computed
                if at in missing
            }
            self._cache.put(list(fresh.values()), urgent=urgent)
            found |= {key: entry.value for key, entry in fresh.items()}
        return [found[key] for key in keys]


def in_parts(items: Sequence[Item], most_tokens: int) -> Iterator[slice]:
    """Runs of items with at most so many tokens, or of one longer item."""
    start = tokens = 0
    for at, item in enumerate(items):
        if at > start and tokens + item.length > most_tokens:
            yield slice(start, at)
            start, tokens = at, 0
        tokens += item.length
    yield slice(start, len(items))


def _key(space: str, example: Item | Inputs) -> bytes:
    return hashlib.blake2b(f"{space} {example}".encode(), digest_size=16).digest()
