"""A leader's work: fine-tune the level below on some of its own labels, taught by its own level's model."""

import math
from dataclasses import replace

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.ode import buffered
from fewfed.client.stream.policy import Stream
from fewfed.client.update import loop
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.distillation import Distillation
from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.protocol.payload import Payload

RELAYED_EXAMPLES = 256  # of one leader's, so that a turn's cost has a bound


def lead(context: RequestContext) -> Payload:
    """The request's model is the teacher, and its array `student` the weights to train.

    A turn in the relay has a number of `variants`.
    """
    fields, update = context.fields, context.setup.update
    ids, labels = context.gold_ids, context.gold_labels
    if context.setup.stream.capacity:  # then its pseudo labels serve too
        ids, labels, _ = buffered(
            context, context.live.stream if context.live else Stream.among(context.snapshot)
        )
    batch = update.gold_batch or update.batch
    if "variants" in fields:
        count, schedule = RELAYED_EXAMPLES, "cosine"
    else:  # the result replaces the level's model, so a round's few examples get more and gentler steps
        count, schedule, batch = math.ceil(fields["share"] * len(ids)), update.schedule, math.ceil(batch / 4)
    drawn, model = context.random.permutation(len(ids))[:count], {"weights": context.arrays["student"]}
    if not len(drawn):
        return Payload({"count": 0}, model)
    student = context.load_level(fields["student_level"])
    student.load(model)
    examples = _taught(context, student, ids[drawn], labels[drawn])
    update = update.model_copy(update={"epochs": 1, "delta": "last", "batch": batch, "schedule": schedule})
    training = TrainContext(student, examples, update, context.random, model, gold=True, rate_factor=0.5)
    loss = Distillation(training, fields["distillation"], fields["temperature"])
    return Payload(
        {"count": len(drawn)}, loop.train(training, context.callback, fields["progress"], loss).shared
    )


def _taught(
    context: RequestContext, student: Classifier, ids: np.ndarray, labels: np.ndarray
) -> list[Labelled]:
    """Everything is read before the first pass, during which an arrival might evict an example."""
    pupil, live = replace(context, classifier=student), bool(context.live)
    theirs, own = pupil.features(ids, at_once=live), context.features(ids, at_once=live)
    variants = context.variants(ids, context.fields.get("variants", 0) * len(ids))
    examples = [
        Labelled(theirs, at, label, taught=logits)
        for at, (label, logits) in enumerate(zip(labels.tolist(), context.logits(own).float(), strict=True))
    ]
    # A variant may no longer fit any label, so it has one of no weight.
    # Each has features of its own, since reading one would otherwise recompute its whole uncached block.
    return examples + [
        Labelled(pupil.uncached([inputs]), 0, examples[0].label, weight=0, taught=logits)
        for inputs, logits in zip(variants, context.logits(context.uncached(variants)).float(), strict=True)
    ]
