"""Samples of a device's posterior: each is the mean of one epoch's iterates."""

import numpy as np
import torch

from fewfed.client.update.context import TrainContext
from fewfed.common.backends.torch.classifier import flattened
from fewfed.common.stats.posterior import posterior_delta


class Sampler:
    def __init__(self, training: TrainContext, steps_per_epoch: int) -> None:
        self._update, self._steps_per_epoch, self._steps = training.update, steps_per_epoch, 0
        self._received = training.classifier.weights()
        self._tensors = [tensor.detach() for tensor in training.classifier.trainable.values()]
        self._means = [torch.zeros_like(tensor) for tensor in self._tensors]
        self._samples: list[np.ndarray] = []

    def observe(self) -> None:
        """Call after each step."""
        epoch, earlier = divmod(self._steps, self._steps_per_epoch)
        self._steps += 1
        if epoch < self._update.burn_in_epochs:
            return
        torch._foreach_lerp_(self._means, self._tensors, 1 / (earlier + 1))
        if earlier + 1 == self._steps_per_epoch:
            self._samples.append(flattened(self._means))

    def weights(self) -> np.ndarray:
        """The received weights less the delta, so that the server merges them as any others."""
        if not self._samples:  # time ran out first
            return flattened(self._tensors)
        relative = self._update.shrinkage_unit == "spread"
        delta = posterior_delta(self._received, self._samples, self._update.shrinkage, relative=relative)
        return self._received - delta
