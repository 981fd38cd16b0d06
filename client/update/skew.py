"""Training on a device whose classes are not in the fleet's proportions."""

from dataclasses import replace

import numpy as np

from fewfed.client.update.context import TrainContext
from fewfed.common.protocol.model import Parameters


def unskewed(training: TrainContext, shares: np.ndarray) -> TrainContext:
    """Given the fleet's class `shares`, the device's own are added to the logits, so it need not learn them.

    On a device of one class the gradient is then tiny but still all one way, and AdamW would scale it up to
    a full step. So the rate also falls with the variety of its labels.
    """
    if not shares.size:
        return training
    labels, weights = zip(*((int(each.label), each.weight) for each in training.examples), strict=True)
    counts = np.bincount(labels, weights, len(shares))
    own, bias = counts / counts.sum(), np.log((counts / shares + 1) / (counts.sum() + 1))
    variety = np.clip((1 - own @ own) / (1 - shares @ shares), 0, 1)
    return replace(
        training,
        examples=[
            each if each.taught is None else replace(each, taught=each.taught + bias)
            for each in training.examples
        ],
        received=Parameters(training.received).with_bias(bias),
        rate_factor=training.rate_factor * float(variety) ** 0.5,
    )
