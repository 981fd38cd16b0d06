"""A device among levels: it sums features for its own head and for shallower ones, and may lead."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.ode import buffered, caught_up
from fewfed.client.stream.policy import StreamState
from fewfed.client.update import loop
from fewfed.client.update.context import Labelled, TrainContext, unskewed
from fewfed.client.update.losses import Distillation
from fewfed.common.data.examples import HELD_OUT_FOLDS
from fewfed.common.models.features import Features
from fewfed.common.models.ref import ModelRef
from fewfed.common.portable.head import apply_head
from fewfed.common.protocol import life
from fewfed.common.protocol.auto import ClassSums, MomentSums
from fewfed.common.protocol.fedavg import Update
from fewfed.common.protocol.model import Parameters
from fewfed.common.stats import moments

_COMPARED = 256  # of a device's held-out labels


def level_moments(request: life.LevelMoments, context: RequestContext) -> MomentSums:
    blocks = chain(_gold(request, context), _pool(request, context))
    return moments.feature_moments(blocks, len(context.setup.task.classes))


def level_sums(request: life.LevelSums, context: RequestContext) -> ClassSums:
    """A deeper model labels only the pool: it has fitted the gold labels, and would betray hidden ones."""
    taught = request
    if request.depth != request.depths[0]:  # its logits are then the prior, and all of the teacher
        taught = request.but(teachers=0 * request.teachers, teacher_prior_weights=[1.0])
    gold = moments.class_sums(request, _gold(request, context))
    return ClassSums.added([gold, moments.class_sums(taught, _pool(request, context))])


def tally(request: life.Tally, context: RequestContext) -> life.Tallied:
    rows = caught_up(request, context)[0].closed_tally
    return life.Tallied(rows=rows) if isinstance(rows, np.ndarray) else life.Tallied()


def compare(request: life.Compare, context: RequestContext) -> life.Gains:
    held_out = np.flatnonzero(context.gold_folds < HELD_OUT_FOLDS)[:_COMPARED]
    rows = context.features(context.gold_ids[held_out], at_once=True)
    truth = np.eye(len(context.setup.task.classes))[context.gold_labels[held_out]]
    after = context.probabilities(rows)
    context.encoder.load({"weights": request.before})
    before = context.probabilities(rows, cache_outputs=True)
    gains = ((before - truth) ** 2 - (after - truth) ** 2).sum(axis=1)
    return life.Gains(counts=truth.sum(axis=0), sums=gains @ truth, squares=gains @ gains)


def distil(request: life.Distil, context: RequestContext) -> Update:
    update, fitted = context.setup.update, context.fitted(request.hold_out)
    ids, labels = context.gold_ids[fitted], context.gold_labels[fitted]
    if context.setup.stream.capacity:  # then its pseudo labels serve too
        stream = context.live.stream if context.live else StreamState.among(context.snapshot)
        ids, labels, _ = buffered(context, stream, request.hold_out)
    batch = update.gold_batch or update.batch
    if request.variants is not None:
        count, schedule = life.RELAYED_EXAMPLES, "cosine"
    else:  # the result replaces the level's model, so a round's few examples get more and gentler steps
        count, schedule, batch = math.ceil(request.share * len(ids)), update.schedule, math.ceil(batch / 4)
    drawn = context.random.permutation(len(ids))[:count]
    model = Parameters(Parameters(context.model).level_head(request.student_level), weights=request.student)
    if not len(drawn):
        return Update()
    pupil = context.under(ModelRef.of(context.setup).at(request.student_level), model)
    examples = _taught(context, pupil, ids[drawn], labels[drawn], request.variants or 0)
    update = update.model_copy(update={"epochs": 1, "delta": "last", "batch": batch, "schedule": schedule})
    classifier = pupil.classifier
    training = TrainContext(classifier, examples, update, context.random, model, gold=True, rate_factor=0.5)
    training = unskewed(training, request.class_shares)
    loss = Distillation(training, request.distillation, request.temperature)
    outcome = loop.train(training, context.callback, request.progress, loss)
    return Update.of(request, model, Parameters(outcome.shared), len(drawn), outcome.loss)


def _gold(request: life.AtDepth, context: RequestContext) -> Iterator[moments.Block]:
    return _blocks_of(request, context, context.gold_ids, context.gold_labels, context.gold_folds)


def _pool(request: life.AtDepth, context: RequestContext) -> Iterator[moments.Block]:
    """A slow device keeps to the part that it reached, as it does for the moment head."""
    reached, size = 0, len(context.pool_ids)
    for block in _blocks_of(request, context, context.pool_ids, np.full(size, -1), np.zeros(size, int)):
        reached += len(block.x)
        yield block
    if reached < size and not context.setup.stream.capacity:
        context.snapshot = context.snapshot | {"kept_ids": context.pool_ids[:reached]}


def _blocks_of(
    request: life.AtDepth, context: RequestContext, ids: np.ndarray, labels: np.ndarray, folds: np.ndarray
) -> Iterator[moments.Block]:
    """Features at the request's depth. Beside them are the logits of a deeper model, or of the prompt."""

    def rows(under: RequestContext, *, stop_at_deadline: bool = False) -> Features:
        return under.features(ids, at_once=bool(context.live), stop_at_deadline=stop_at_deadline)

    depths, width = request.depths, context.encoder.feature_width
    own = rows(context, stop_at_deadline=-1 in labels).at_depths(depths).outputs(cache_outputs=True)
    if request.depth not in depths:
        lower = context.under(ModelRef.of(context.setup).at(request.depth), {"weights": request.shallower})
        apart = rows(lower).outputs(cache_outputs=True)
    for block in own:
        each, logits = np.split(block.features, len(depths), axis=1), block.logits
        features = each[depths.index(request.depth)] if request.depth in depths else next(apart).features
        if request.depth != depths[0]:
            logits = apply_head(context.model, logits, block.features[:, :width])
        span = slice(block.start, block.start + len(logits))
        yield moments.Block(features, logits, labels[span], folds[span])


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
