"""An encoder's passes over a fixed list of rows, with what it computes kept in a cache.

A matrix product's last bits depend on its batch. So rows go through in fixed blocks, and a cache miss
recomputes its whole block.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from fewfed.common.data.examples import Inputs, tag_of
from fewfed.common.models.cache import Entry, FeatureCache
from fewfed.common.models.encoder import Encoder
from fewfed.common.portable.head import apply_head
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.payload import Arrays
from fewfed.common.recipe.schema import View

EXACT = "exact"  # beside a recipe's precisions: nothing is rounded, even for the cache
NO_CHANCE = np.random.default_rng(0)  # for the view "none", which draws nothing
_ENCODED_ITEMS = 1024  # kept in memory, so that a small pool is decoded once for all its epochs
_PASS_TIME = 0.45  # of what a request allows, since training may follow

Compute = Callable[[Sequence[int]], list[bytes]]  # from rows' positions to a value for each


@dataclass(frozen=True)
class Outputs:
    start: int  # the position of the block's first row
    logits: np.ndarray  # [rows, classes]; zeros where the encoder has no prior
    features: np.ndarray  # [rows, width]


class Features:
    def __init__(
        self,
        encoder: Encoder,
        examples: Sequence[Inputs],
        precision: str = EXACT,
        cache: FeatureCache | None = None,
        callback: ProgressCallback | None = None,
        *,
        shared_cache: bool = False,
        stop_at_deadline: bool = False,
    ) -> None:
        """A shared cache holds parts of other runs' blocks, so there a miss computes only what is missing.

        If `stop_at_deadline`, `outputs` stops early when time is short.
        """
        self.encoder, self.examples, self.precision = encoder, examples, precision
        self.callback, self._stop_at_deadline = callback or ProgressCallback(), stop_at_deadline
        self._cache, self._shared_cache, self._space = cache, shared_cache, encoder.cache_space(precision)
        self.item = lru_cache(_ENCODED_ITEMS)(lambda at: encoder.encode(examples[at]))
        self._last_block: tuple[int, list[bytes]] = -1, []  # for `frozen_row`, where there is no cache

    def __len__(self) -> int:
        return len(self.examples)

    def at_depths(self, depths: Sequence[int]) -> "Features":
        """The same rows, with features as `Encoder.side_by_side` gives them."""
        options = {"shared_cache": self._shared_cache, "stop_at_deadline": self._stop_at_deadline}
        encoder = self.encoder.side_by_side(depths)
        return Features(encoder, self.examples, self.precision, self._cache, self.callback, **options)

    def blocks(self) -> Iterator[range]:
        return map(self._block, range(0, len(self), self.encoder.block))

    def outputs(
        self,
        *,
        cache_outputs: bool = False,
        view: View = "none",
        random: np.random.Generator = NO_CHANCE,
        alone: bool = False,
    ) -> Iterator[Outputs]:
        """Every row under the weights that the encoder holds, a block at a time.

        Computed `alone`, a row has no effect on another's last bits.
        """
        encoder, classes, space = self.encoder, self.encoder.task.outputs, None
        if cache_outputs and view == "none" and encoder.source.pretrained:
            weights = hashlib.sha256(encoder.weights().data).hexdigest()
            task = encoder.task.model_dump(exclude={"label_column", "renamed", "names"})
            space = f"{self._space} {task} {encoder.tune} {weights}"

        def score(positions: Sequence[int]) -> list[bytes]:
            if alone and len(positions) > 1:
                return [row for at in positions for row in score([at])]
            features, logits = encoder.score(self, positions, view, random)
            prior = np.zeros((len(features), classes)) if logits is None else logits
            return [row.tobytes() for row in np.hstack([prior, features], dtype=np.float32)]

        for block in self.blocks():
            # Found by their inputs, so that a later pass need not even encode them.
            keys = [_key(space, self.examples[at]) for at in block] if space else []
            stored = self._cached(keys, block, score, urgent=True) if space else score(block)
            rows = np.frombuffer(bytearray().join(stored), np.float32).reshape(len(block), -1)
            self.callback.advance(block.stop, len(self))
            yield Outputs(block.start, rows[:, :classes], rows[:, classes:])
            if self._stop_at_deadline and self.callback.time_spent() > _PASS_TIME:
                return

    def logits(self, model: Arrays, **options: Any) -> np.ndarray:
        """[rows, outputs], under `model`'s head. The options are those of `outputs`."""
        blocks = [apply_head(model, block.logits, block.features) for block in self.outputs(**options)]
        return np.concatenate([np.empty((0, self.encoder.task.outputs)), *blocks])

    def frozen(self, block: Sequence[int], compute: Compute) -> list[bytes]:
        """For a back end: what it makes of these rows' items whatever its weights, computed once."""
        return self._cached([_key(self._space, self.item(at)) for at in block], block, compute)

    def frozen_row(self, position: int, compute: Compute) -> bytes:
        """The same of one row, computed with the rest of its block."""
        key, block = _key(self._space, self.item(position)), self._block(position)
        if self._cache and (found := self._cache.get([key])):
            return found[key]
        if self._last_block[0] != block.start:
            self._last_block = block.start, self.frozen(block, compute)
        value = self._last_block[1][position - block.start]
        if self._cache and not self._cache.get([key]):  # or each epoch would pay for the whole block
            self._cache.put([Entry(key, value, tag_of(self.examples[position]))], urgent=True)
        return value

    def _block(self, position: int) -> range:
        start = position - position % self.encoder.block
        return range(start, min(len(self), start + self.encoder.block))

    def _cached(
        self, keys: Sequence[bytes], block: Sequence[int], compute: Compute, *, urgent: bool = False
    ) -> list[bytes]:
        if self._cache is None:
            return compute(block)
        found = self._cache.get(keys)
        if missing := [at for at, key in enumerate(keys) if key not in found]:
            wanted = missing if self._shared_cache else list(range(len(block)))
            computed = dict(zip(wanted, compute([block[at] for at in wanted]), strict=True))
            entries = (Entry(keys[at], computed[at], tag_of(self.examples[block[at]])) for at in missing)
            fresh = {entry.key: entry for entry in entries}
            self._cache.put(list(fresh.values()), urgent=urgent)
            found |= {key: entry.value for key, entry in fresh.items()}
        return [found[key] for key in keys]


def _key(space: str, example: object) -> bytes:
    return hashlib.blake2b(f"{space} {example}".encode(), digest_size=16).digest()
