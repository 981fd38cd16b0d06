"""Local training: a few epochs under one of the losses, with FedPA's samples of the posterior."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn, optim

from fewfed.client.update.context import TrainContext
from fewfed.client.update.losses import Plain
from fewfed.common.backends.torch.classifier import flattened
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.fedavg import GoldGradientSum
from fewfed.common.protocol.payload import Arrays
from fewfed.common.rules import rule
from fewfed.common.stats.posterior import posterior_delta

_TRAINING_TIME = 0.7  # of what a request allows; the rest is for the reply to travel
_DECAY = {"adamw": 0.01, "sgd": 5e-4}
_SGD_RATE = 0.03


@dataclass(frozen=True)
class Outcome:
    loss: float  # the mean over the first epoch
    shared: Arrays  # "weights", and whatever else the loss sends
    memory: Arrays  # for when the device next trains
    done: float  # the share of the steps that there was time for


def train(
    training: TrainContext, callback: ProgressCallback, progress: float = 0, loss: Plain | None = None
) -> Outcome:
    """`progress` is the share of the stage's rounds that have passed. `loss` replaces the recipe's."""
    update, examples, classifier = training.update, training.examples, training.classifier
    training.seed_dropout()
    kind: type[Plain] = rule("loss", update.loss)
    loss = loss or (Plain if training.gold and not kind.applies_to_gold else kind)(training)
    rate_factor = (1 + math.cos(math.pi * progress)) / 2 if update.schedule == "cosine" else 1
    optimiser = _optimiser(training, loss.private, rate_factor)
    steps_per_epoch = math.ceil(len(examples) / update.batch)
    steps = steps_per_epoch * update.epochs
    linear = update.schedule == "linear"
    schedule = optim.lr_scheduler.LambdaLR(optimiser, lambda step: 1 - step / steps if linear else 1)
    sampler = Sampler(training, steps_per_epoch) if update.delta == "posterior" else None
    first_epoch_loss, first_epoch_examples = 0.0, 0
    classifier.zero_grad()  # a cancelled request may have left some
    epochs = (training.random.permutation(len(examples)) for _ in range(update.epochs))
    batches = (positions for order in epochs for positions in np.array_split(order, steps_per_epoch))
    for step, positions in enumerate(batches, 1):
        batch_loss = loss.backward([examples[at] for at in positions])
        if step <= steps_per_epoch:
            first_epoch_loss += batch_loss
            first_epoch_examples += len(positions)
        if update.clip:
            torch.nn.utils.clip_grad_norm_([*classifier.trainable.values(), *loss.private], update.clip)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        if sampler:
            sampler.observe()
        callback.advance(step, steps)
        if callback.time_spent() > _TRAINING_TIME:
            break
    shared = {"weights": (sampler or classifier).weights(), **loss.shared()}
    memory = loss.local_state()
    if update.keep_momentum and update.optimiser == "sgd":
        memory["momentum"] = flattened(
            optimiser.state[tensor].get("momentum_buffer", torch.zeros_like(tensor))
            for tensor in classifier.trainable.values()
        )
    return Outcome(first_epoch_loss / first_epoch_examples, shared, memory, step / steps)


def summed_gradient(training: TrainContext, callback: ProgressCallback) -> GoldGradientSum:
    """Of as many examples as there is time for. The weights stay as they are."""
    examples, classifier, size = training.examples, training.classifier, training.update.batch
    training.seed_dropout()
    count, loss, gradient = 0, 0.0, np.zeros(classifier.weights().size)
    while count < len(examples) and not (count and callback.time_spent() > _TRAINING_TIME):
        batch = examples[count : count + size]
        classifier.zero_grad()
        loss += Plain(training).backward(batch)
        gradient += len(batch) * flattened(
            torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
            for tensor in classifier.trainable.values()
        )
        count += len(batch)
        callback.advance(count, len(examples))
    classifier.zero_grad()
    return GoldGradientSum(count=count, loss=loss, gradient=gradient)


def _optimiser(training: TrainContext, private: list[nn.Parameter], rate_factor: float) -> optim.Optimizer:
    update, trainable = training.update, training.classifier.trainable
    decay = _DECAY[update.optimiser] if update.decay is None else update.decay
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, tensor in [*trainable.items(), *(("head.private", tensor) for tensor in private)]:
        rate = rate_factor * training.rate_factor * (update.rate or _default_rate(training, name))
        members.setdefault((rate, decay if tensor.ndim > 1 else 0), []).append(tensor)
    groups = [{"params": group, "lr": lr, "weight_decay": decay} for (lr, decay), group in members.items()]
    if update.optimiser == "adamw":
        return optim.AdamW(groups)
    optimiser = optim.SGD(groups, momentum=update.momentum, nesterov=update.momentum > 0, foreach=True)
    if "momentum" in training.memory:
        for name, values in training.classifier.tensors(training.memory["momentum"]).items():
            optimiser.state[trainable[name]]["momentum_buffer"] = values
    return optimiser


def _default_rate(training: TrainContext, name: str) -> float:
    classifier = training.classifier
    if training.update.optimiser == "sgd":
        return _SGD_RATE
    if classifier.tune.depth and classifier.tune.rule == "bias" and not classifier.task.prompted:
        rate = 3e-3 if "head_weight" in training.received else 1e-2  # such a head magnifies every change
        return rate / classifier.tuned_depth**0.5  # fewer layers must each move further
    return classifier.adam_rate(name)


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
