"""The last step from a classifier's outputs to the model's logits, which the server sets in closed form."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional


def apply_head(model: Mapping[str, np.ndarray], logits: Tensor, features: Tensor) -> Tensor:
    """`prompt_weight * logits + features @ head_weight.T + head_bias`, with whichever of them `model` has.

    With a `head_projection`, the features are first centred, projected and scaled to unit length.
    """

    def array(name: str) -> Tensor:
        return torch.tensor(model[name], dtype=torch.float64, device=logits.device)

    logits = logits.double()  # the bias cancels the features' offsets, which may be large
    if "prompt_weight" in model:
        logits = logits * array("prompt_weight")
    if "head_projection" in model:
        features = functional.normalize((features - array("head_centre")) @ array("head_projection"), dim=1)
    if "head_weight" in model:
        logits = logits + features.double() @ array("head_weight").T
    if "head_bias" in model:
        logits = logits + array("head_bias")
    return logits
