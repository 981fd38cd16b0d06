"""The last step from an encoder's outputs to the model's logits, which the server sets in closed form."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def apply_head(model: Mapping[str, np.ndarray], logits: Any, features: Any) -> Any:
    """`prompt_weight * logits + features @ head_weight.T + head_bias`, with whichever of them `model` has.

    With a `head_projection`, the features are first centred, projected and scaled to unit length.
    It takes numpy arrays, or tensors for gradients to flow through, and returns the same in float64, since
    the bias cancels the features' offsets, which may be large.
    """
    if isinstance(logits, np.ndarray):
        logits, features, array = logits.astype(float), features.astype(float), np.asarray
    else:
        logits, features = logits.double(), features.double()
        array = logits.new_tensor
    if "prompt_weight" in model:
        logits = logits * array(model["prompt_weight"])
    if "head_projection" in model:
        features = (features - array(model["head_centre"])) @ array(model["head_projection"])
        features = features / (features**2).sum(1)[:, None].clip(1e-24) ** 0.5
    if "head_weight" in model:
        logits = logits + features @ array(model["head_weight"]).T
    if "head_bias" in model:
        logits = logits + array(model["head_bias"])
    return logits


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the last axis."""
    values = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return values / values.sum(axis=-1, keepdims=True)
