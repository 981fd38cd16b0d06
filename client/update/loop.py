"""Local training: a few epochs over labelled examples, under one of the losses."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from fewfed.client.update.context import TrainContext
from fewfed.client.update.optimiser import momentum_of, optimiser_for
from fewfed.client.update.plain import Plain
from fewfed.client.update.sampler import Sampler
from fewfed.common.progress import ProgressCallback
from fewfed.common.protocol.payload import Arrays
from fewfed.common.rules import rule

_TRAINING_TIME = 0.7  # of what a request allows; the rest is for the reply to travel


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
    optimiser = optimiser_for(training, loss.private, rate_factor)
    steps_per_epoch = math.ceil(len(examples) / update.batch)
    steps = steps_per_epoch * update.epochs
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: 1 - step / steps if update.schedule == "linear" else 1
    )
    sampler = Sampler(training, steps_per_epoch) if update.delta == "posterior" else None
    first_epoch_loss, first_epoch_examples = 0.0, 0
    classifier.zero_grad()  # a cancelled request may have left some
    batches = (
        positions
        for _ in range(update.epochs)
        for positions in np.array_split(training.random.permutation(len(examples)), steps_per_epoch)
    )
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
    weights = (sampler or classifier).weights()
    keeps_momentum = update.keep_momentum and update.optimiser == "sgd"
    memory = loss.local_state() | ({"momentum": momentum_of(optimiser, training)} if keeps_momentum else {})
    return Outcome(
        first_epoch_loss / first_epoch_examples, {"weights": weights, **loss.shared()}, memory, step / steps
    )
