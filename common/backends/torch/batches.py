"""Batches for a classifier's tuned layers, with the frozen ones run once for each row.

A first pass is rounded as the cache would round it, so a hit and a miss give the same.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fewfed.common.models.features import EXACT, NO_CHANCE, Features
from fewfed.common.recipe.schema import View

if TYPE_CHECKING:
    from fewfed.common.backends.torch.classifier import Classifier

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


@dataclass(frozen=True)
class Precision:
    """Its `repr` is in cache keys."""

    bf16: bool  # of matrix products
    stored: type[np.float16] | type[np.float32]

    def applied(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, torch.bfloat16, enabled=self.bf16)


@cache
def precision_of(setting: str, device: torch.device) -> Precision:
    bf16 = setting == "bf16" or (setting == "auto" and _has_bf16(device))
    return Precision(bf16, np.float32 if setting == EXACT else np.float16)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def prepared(rows: Features, position: int) -> Prepared:
    """One row, ready for `batch`."""
    cut = rows.encoder.for_training().cut
    return Prepared(rows.item(position), rows.frozen_row(position, partial(_lower, rows)) if cut else b"")


def prepared_block(rows: Features, block: Sequence[int]) -> list[Prepared]:
    cut = rows.encoder.for_training().cut
    frozen = rows.frozen(block, partial(_lower, rows)) if cut else [b""] * len(block)
    return list(map(Prepared, map(rows.item, block), frozen))


def frozen_values(rows: Features, examples: Sequence[Prepared]) -> np.ndarray:
    """Their frozen layers' outputs end to end: [positions, frozen width]."""
    classifier, precision = _parts_of(rows)
    values = np.frombuffer(bytearray().join(each.frozen for each in examples), precision.stored)
    return values.reshape(-1, classifier.frozen_width)


def batch(
    rows: Features, examples: Sequence[Prepared], view: View = "none", random: np.random.Generator = NO_CHANCE
) -> Batch:
    classifier, hidden = rows.encoder.for_training(), None
    if classifier.cut:
        hidden = torch.from_numpy(frozen_values(rows, examples)).to(classifier.device).float()
    return classifier.collate([each.item for each in examples], hidden, view, random)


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
    (classifier, precision), items = _parts_of(rows), list(map(rows.item, positions))
    with rows.callback.phase("first_pass"), precision.applied(classifier.device):
        outputs = (
            each for part in in_parts(items, SCORING_TOKENS) for each in classifier.frozen(items[part])
        )
        return [each.float().cpu().numpy().astype(precision.stored).tobytes() for each in outputs]


def _parts_of(rows: Features) -> tuple["Classifier", Precision]:
    classifier = rows.encoder.for_training()
    return classifier, precision_of(rows.precision, classifier.device)
