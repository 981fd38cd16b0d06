"""Local training: a few epochs over labelled examples, under one of the losses."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fewfed.client.update.fedcon import FedCon
from fewfed.client.update.fedmatch import FedMatch
from fewfed.client.update.lesson import Lesson
from fewfed.client.update.maml import Maml
from fewfed.client.update.mixup import Mixup
from fewfed.client.update.optimiser import momentum_of, optimiser_for
from fewfed.client.update.plain import Plain
from fewfed.client.update.protonet import ProtoNet
from fewfed.client.update.sampler import Sampler
from fewfed.client.update.sharpness import Sharpness
from fewfed.common.messages import Arrays
from fewfed.common.models.features import Watcher

_LOSSES: dict[str, type[Plain]] = {
    "plain": Plain,
    "sharpness": Sharpness,
    "mixup": Mixup,
    "fedmatch": FedMatch,
    "fedcon": FedCon,
    "maml": Maml,
    "protonet": ProtoNet,
}


@dataclass(frozen=True)
class Outcome:
    loss: float  # the mean over the first epoch
    shared: Arrays  # "weights", and whatever else the loss sends
    memory: Arrays  # for the device's next lesson


def train(lesson: Lesson, watcher: Watcher, progress: float = 0, loss: Plain | None = None) -> Outcome:
    """`progress` is the share of the stage's rounds that have passed. `loss` replaces the recipe's."""
    update, examples, classifier = lesson.update, lesson.examples, lesson.classifier
    seed = int(lesson.random.integers(2**63))
    # `torch.manual_seed` takes milliseconds to note down its caller for accelerators that are not there.
    (torch.default_generator if classifier.device.type == "cpu" else torch).manual_seed(seed)
    kind = _LOSSES[update.loss]
    loss = loss or (Plain if lesson.gold and not kind.applies_to_gold else kind)(lesson)
    rate_factor = (1 + math.cos(math.pi * progress)) / 2 if update.schedule == "cosine" else 1
    optimiser = optimiser_for(lesson, loss.private, rate_factor)
    steps_per_epoch = math.ceil(len(examples) / update.batch)
    steps = steps_per_epoch * update.epochs
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: 1 - step / steps if update.schedule == "linear" else 1
    )
    sampler = Sampler(lesson, steps_per_epoch) if update.delta == "posterior" else None
    first_epoch_loss = 0.0
    classifier.zero_grad()  # a cancelled request may have left some
    for epoch in range(update.epochs):
        batches = np.array_split(lesson.random.permutation(len(examples)), steps_per_epoch)
        for step, positions in enumerate(batches, epoch * steps_per_epoch + 1):
            batch_loss = loss.backward([examples[at] for at in positions])
            first_epoch_loss += 0 if epoch else batch_loss
            if update.clip:
                torch.nn.utils.clip_grad_norm_([*classifier.trainable.values(), *loss.private], update.clip)
            optimiser.step()
            schedule.step()
            optimiser.zero_grad()
            if sampler:
                sampler.observe()
            watcher.advance(step, steps)
    weights = (sampler or classifier).weights()
    keeps_momentum = update.keep_momentum and update.optimiser == "sgd"
    memory = loss.remembered() | ({"momentum": momentum_of(optimiser, lesson)} if keeps_momentum else {})
    return Outcome(first_epoch_loss / len(examples), {"weights": weights, **loss.shared()}, memory)
