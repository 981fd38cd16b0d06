"""The arithmetic of combining updates, and the server's step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewfed.common.lazy import LazyMap
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.recipe.schema import Merge
from fewfed.common.rules import rule

_ADAPTIVITY = 1e-3


def weighted_mean(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """A running sum in the order given, in float64."""
    total = np.zeros(vectors[0].shape)
    for vector, share in zip(vectors, shares, strict=True):
        total += vector * np.float64(share)
    return (total / sum(shares)).astype(vector.dtype)


def median(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """Of each coordinate. A share is the sender's own claim, so a robust rule cannot use it."""
    return np.median(list(vectors), axis=0, overwrite_input=True)


def trimmed_mean(vectors: Sequence[np.ndarray], shares: Sequence[float]) -> np.ndarray:
    """Of each coordinate, without the highest and lowest fifth, rounded up as far as leaves a middle."""
    cut = min(math.ceil(len(vectors) / 5), (len(vectors) - 1) // 2)
    return np.sort(list(vectors), axis=0)[cut : len(vectors) - cut].mean(axis=0)


def combined(replies: Sequence[Payload], name: str, merge: Merge) -> np.ndarray:
    """One array of these replies, under the recipe's rule and shares."""
    shares = shares_of([reply.fields for reply in replies], merge.weights)
    vectors = LazyMap(lambda reply: reply.arrays[name], replies)
    return np.asarray(rule("merge", merge.rule)(vectors, shares), vectors[0].dtype)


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
    if (merge.optimiser, merge.rate, merge.momentum) == ("sgd", 1, 0):
        return target, {}
    delta, velocity, squares = weights - target, memory.get("velocity", 0), memory.get("squares", 0)
    if merge.optimiser == "sgd":
        kept = {"velocity": merge.momentum * velocity + delta}
    elif merge.optimiser == "adam":  # with no bias correction, as in Reddi et al. (ICLR 2021)
        kept = {"velocity": 0.9 * velocity + 0.1 * delta, "squares": 0.99 * squares + 0.01 * delta**2}
    else:
        kept = {"squares": squares + delta**2}
    step = kept.get("velocity", delta) / (np.sqrt(kept["squares"]) + _ADAPTIVITY if "squares" in kept else 1)
    return (weights - merge.rate * step).astype(weights.dtype), kept
