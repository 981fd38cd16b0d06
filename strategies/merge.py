"""The arithmetic of combining updates, and the server's step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewfed.common.messages import Arrays
from fewfed.common.recipe.schema import Merge


def weighted_mean(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """Summed in the order given, in float64."""
    total = np.zeros(vectors[0].shape)
    for vector, share in zip(vectors, shares, strict=True):
        total += vector * np.float64(share)
    return (total / sum(shares)).astype(vectors[0].dtype)


def shares_of(figures: Sequence[Mapping[str, Any]], weights: str) -> list[float]:
    """Not normalised. By `status`, a device where the model is unsure counts more, whatever its size."""
    if weights == "count":
        return [each["count"] for each in figures]
    doubts: list[float] = [max(0.0, 1 - each.get("status", 1)) for each in figures]
    return doubts if weights == "status" and any(doubts) else [1.0] * len(figures)


def server_step(
    weights: np.ndarray, target: np.ndarray, memory: Arrays, merge: Merge
) -> tuple[np.ndarray, Arrays]:
    """New weights and the optimiser's new memory, treating `weights - target` as a gradient."""
    if (merge.rate, merge.momentum) == (1, 0):
        return target, {}
    velocity = merge.momentum * memory.get("velocity", 0) + (weights - target)
    return (weights - merge.rate * velocity).astype(weights.dtype), {"velocity": velocity}
