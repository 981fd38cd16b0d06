"""A device's optimiser, with a default rate for each kind of tensor."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from fewfed.client.update.context import TrainContext

_DECAY = {"adamw": 0.01, "sgd": 5e-4}
_SGD_RATE = 0.03


def optimiser_for(
    training: TrainContext, private: Sequence[nn.Parameter], rate_factor: float
) -> torch.optim.Optimizer:
    update, trainable = training.update, training.classifier.trainable
    decay = _DECAY[update.optimiser] if update.decay is None else update.decay
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, tensor in [*trainable.items(), *(("head.private", tensor) for tensor in private)]:
        rate = rate_factor * training.rate_factor * (update.rate or _default_rate(training, name))
        members.setdefault((rate, decay if tensor.ndim > 1 else 0), []).append(tensor)
    groups = [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in members.items()]
    if update.optimiser == "adamw":
        return torch.optim.AdamW(groups)
    optimiser = torch.optim.SGD(groups, momentum=update.momentum, nesterov=update.momentum > 0, foreach=True)
    if "momentum" in training.memory:
        for name, values in training.classifier.tensors(training.memory["momentum"]).items():
            optimiser.state[trainable[name]]["momentum_buffer"] = values
    return optimiser


def momentum_of(optimiser: torch.optim.Optimizer, training: TrainContext) -> np.ndarray:
    buffers = [
        optimiser.state[tensor].get("momentum_buffer", torch.zeros_like(tensor)).flatten()
        for tensor in training.classifier.trainable.values()
    ]
    return torch.cat(buffers).cpu().numpy()


def _default_rate(training: TrainContext, name: str) -> float:
    classifier = training.classifier
    if training.update.optimiser == "sgd":
        return _SGD_RATE
    if classifier.tune.depth and classifier.tune.rule == "bias" and not classifier.task.prompted:
        return 1e-2 / classifier.tuned_depth**0.5  # fewer layers must each move further
    if name.startswith("head.") or "lora_" in name or not classifier.source.pretrained:
        return 1e-3
    whole_module = (
        classifier.tune.rule == "all" or name.removesuffix("bias") + "weight" in classifier.trainable
    )
    return 2e-5 if whole_module else 2e-3
