"""From the states of a text's tokens to its features."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .reading import Reading

_POOLS = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "lasttoken": lambda states: states[-1],
}


def pooled(texts: Sequence[Tensor], reading: Reading, dense: Mapping[str, Tensor]) -> Tensor:
    """Each text is [tokens, width].

    Normalised features have a mean square of 1, not a length of 1, which would slow a head's training.
    """
    features = torch.stack([_POOLS[reading.pooling](states.float()) for states in texts])
    for at, activation in enumerate(reading.dense):
        features = functional.linear(features, dense[f"dense_{at}_weight"], dense.get(f"dense_{at}_bias"))
        features = getattr(nn, activation)()(features)
    return functional.normalize(features) * features.shape[1] ** 0.5 if reading.normalised else features
