"""A leader's work: fine-tune the level below on some of its own labels, taught by its own level's model."""

import math

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.ode import buffered
from fewfed.client.stream.policy import StreamState
from fewfed.client.update import loop
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.losses import Distillation
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.fedavg import Update
from fewfed.common.protocol.life import RELAYED_EXAMPLES, Distil
from fewfed.common.protocol.model import Parameters


def distil(request: Distil, context: RequestContext) -> Update:
    update = context.setup.update
    ids, labels = context.gold_ids, context.gold_labels
    if context.setup.stream.capacity:  # then its pseudo labels serve too
        stream = context.live.stream if context.live else StreamState.among(context.snapshot)
        ids, labels, _ = buffered(context, stream)
    batch = update.gold_batch or update.batch
    if request.variants is not None:
        count, schedule = RELAYED_EXAMPLES, "cosine"
    else:  # the result replaces the level's model, so a round's few examples get more and gentler steps
        count, schedule, batch = math.ceil(request.share * len(ids)), update.schedule, math.ceil(batch / 4)
    drawn, model = context.random.permutation(len(ids))[:count], Parameters(weights=request.student)
    if not len(drawn):
        return Update()
    pupil = context.under(ModelRef.of(context.setup).at(request.student_level), model)
    examples = _taught(context, pupil, ids[drawn], labels[drawn], request.variants or 0)
    update = update.model_copy(update={"epochs": 1, "delta": "last", "batch": batch, "schedule": schedule})
    classifier = pupil.classifier
    training = TrainContext(classifier, examples, update, context.random, model, gold=True, rate_factor=0.5)
    loss = Distillation(training, request.distillation, request.temperature)
    outcome = loop.train(training, context.callback, request.progress, loss)
    return Update.of(request, model, Parameters(outcome.shared), len(drawn), outcome.loss)


def _taught(
    context: RequestContext, pupil: RequestContext, ids: np.ndarray, labels: np.ndarray, variants_each: int
) -> list[Labelled]:
    """Everything is read before the first pass, during which an arrival might evict an example."""
    live = bool(context.live)
    theirs, own = pupil.features(ids, at_once=live), context.features(ids, at_once=live)
    variants = context.variants(ids, variants_each * len(ids))
    examples = [
        Labelled(theirs, at, label, taught=logits)
        for at, (label, logits) in enumerate(zip(labels.tolist(), context.logits(own), strict=True))
    ]
    # A variant may no longer fit any label, so it has one of no weight.
    # Each has features of its own, since reading one would otherwise recompute its whole uncached block.
    return examples + [
        Labelled(pupil.uncached([inputs]), 0, examples[0].label, weight=0, taught=logits)
        for inputs, logits in zip(variants, context.logits(context.uncached(variants)), strict=True)
    ]
