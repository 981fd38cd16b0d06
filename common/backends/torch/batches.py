"""Batches for a classifier's tuned layers, with the frozen ones run once for each row.

A first pass is rounded as the cache would round it, so a hit and a miss give the same.
"""

import os
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fewfed.common.models.features import EXACT, NO_CHANCE, Features
from fewfed.common.recipe.schema import View

SCORING_TOKENS = 1024  # at once; a block of long rows goes in parts
# Activations kept for the backward pass grow with tokens times tuned layers. Larger batches go in parts.
MOST_TOKEN_LAYERS = 2048

# bf16 kernels are compiled per shape, and packed batches seldom repeat one. Left alone, torch would keep
# hundreds of megabytes of them.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "24")
os.environ.setdefault("LRU_CACHE_CAPACITY", "24")


class Item(Protocol):
    """One encoded row. Where layers are frozen, its `str` is its key in the cache."""

    @property
    def length(self) -> int:
        """Its tokens or patches, which bound the memory of a pass."""


class Prepared(NamedTuple):
    item: Item
    frozen: bytes


class Batch(NamedTuple):
    """The arguments of `Classifier.forward`."""

    items: Sequence[Any]
    tensor: Tensor | None  # what the lowest tuned layer reads, if not the items themselves


@cache
def uses_bf16(precision: str, device: torch.device) -> bool:
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def stored_type(precision: str) -> type[np.floating]:
    return np.float32 if precision == EXACT else np.float16


def prepared(rows: Features, position: int) -> Prepared:
    """One row, ready for `batch`."""
    cut = rows.encoder.for_training().cut
    return Prepared(rows.item(position), rows.frozen_row(position, partial(_lower, rows)) if cut else b"")


def prepared_block(rows: Features, block: Sequence[int]) -> list[Prepared]:
    cut = rows.encoder.for_training().cut
    frozen = rows.frozen(block, partial(_lower, rows)) if cut else [b""] * len(block)
    return list(map(Prepared, map(rows.item, block), frozen))


def batch(
    rows: Features, examples: Sequence[Prepared], view: View = "none", random: np.random.Generator = NO_CHANCE
) -> Batch:
    classifier, hidden = rows.encoder.for_training(), None
    if classifier.cut:
        values = np.frombuffer(bytearray().join(row.frozen for row in examples), stored_type(rows.precision))
        hidden = torch.from_numpy(values).to(classifier.device).float().view(-1, classifier.frozen_width)
    return classifier.collate([row.item for row in examples], hidden, view, random)


def in_parts(items: Sequence[Item], most_tokens: int) -> Iterator[slice]:
    """Runs of items with at most so many tokens, or of one longer item."""
    start = tokens = 0
    for at, item in enumerate(items):
        if at > start and tokens + item.length > most_tokens:
            yield slice(start, at)
            start, tokens = at, 0
        tokens += item.length
    yield slice(start, len(items))


def _lower(rows: Features, positions: Sequence[int]) -> list[bytes]:
    classifier, items = rows.encoder.for_training(), list(map(rows.item, positions))
    with rows.callback.phase("first_pass"), classifier.autocast(rows.precision):
        outputs = (row for part in in_parts(items, SCORING_TOKENS) for row in classifier.frozen(items[part]))
        return [row.float().cpu().numpy().astype(stored_type(rows.precision)).tobytes() for row in outputs]
