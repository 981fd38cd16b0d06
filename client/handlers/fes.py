"""Pseudo labels, and the sums behind `strategies.fes.centring`. All share one pass over the examples."""

import math
from collections.abc import Iterator

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.label.rules import learning_status, passing
from fewfed.common.models.features import Outputs
from fewfed.common.portable.head import apply_head, softmax
from fewfed.common.protocol.fes import Centre, CentreSums, LeaveOneOut, PseudoLabel, Sketch, SketchSum
from fewfed.common.protocol.message import Envelope, Reply
from fewfed.common.protocol.validation import ScoreSums
from fewfed.common.rules import rule
from fewfed.common.stats.prototypes import head_of
from fewfed.common.stats.sketch import sketch_of

Sorted = Iterator[tuple[Outputs, np.ndarray]]  # blocks of examples, each with its share in every class


def pseudo_label(request: PseudoLabel, context: RequestContext) -> Reply:
    return Reply(envelope=relabel(context, request.percent))


def relabel(context: RequestContext, percent: int | None = None, *, cache_outputs: bool = False) -> Envelope:
    settings, cache_outputs = context.setup.label, cache_outputs or context.setup.label.centred
    view = "none" if cache_outputs or context.setup.update.view == "none" else "weak"
    predicted = context.probabilities(context.pool, cache_outputs=cache_outputs, view=view)
    if not len(predicted):
        return Envelope(pseudo=0)
    count = settings.count if percent is None else math.floor(len(predicted) * percent / 100)
    if settings.rule == "fixed-threshold":
        chosen, labels = passing(predicted, settings.threshold)
    else:
        chosen, labels = rule("label", settings.rule)(predicted, count)
    context.snapshot = context.snapshot | {
        "pseudo_ids": context.pool_ids[chosen],
        "pseudo_labels": labels,
        "pseudo_sure": predicted[chosen].max(axis=1) >= settings.threshold,
    }
    return Envelope(pseudo=len(chosen), status=learning_status(predicted))


def centre(request: Centre, context: RequestContext) -> CentreSums:
    classes, width = len(context.setup.task.classes), context.encoder.feature_width
    sums = CentreSums.total([], CentreSums.layout({"classes": classes, "width": width}))
    gold = list(_gold(context, request.hold_out))
    for block, posteriors in _pool(request, context) if request.pools else gold:
        features = block.features.astype(float)
        sums.counts[:] += posteriors.sum(axis=0)
        sums.logits[:] += posteriors.T @ block.logits
        sums.features[:] += posteriors.T @ features
        sums.squares[:] += (features**2).sum(axis=0)
    for block, truth in gold:
        sums.gold_counts[:] += truth.sum(axis=0)
        sums.gold_features[:] += truth.T @ block.features
    return sums


def sketch(request: Sketch, context: RequestContext) -> SketchSum:
    total = sketch_of(request.means[:0])
    for block, posteriors in _pool(request, context) if request.pools else _gold(context, request.hold_out):
        total += sketch_of((block.features - posteriors @ request.means) / request.scale)
    return SketchSum(sketch=total)


def leave_one_out(request: LeaveOneOut, context: RequestContext) -> ScoreSums:
    hits = []
    for block, truths in _gold(context, hold_out=False):
        for truth, logits, features in zip(truths, block.logits, block.features.astype(float), strict=True):
            head = head_of(request.without(truth, logits, features))
            hits.append(truth[apply_head(head, logits[None], features[None]).argmax()])
    return ScoreSums(count=len(hits), sum=sum(hits), squares=sum(hits))


def _pool(request: Centre | Sketch, context: RequestContext) -> Sorted:
    for block in context.pool.outputs(cache_outputs=True) if context.name in request.pools else []:
        yield block, softmax(apply_head(context.model, block.logits, block.features))


def _gold(context: RequestContext, hold_out: bool) -> Sorted:
    fitted = context.fitted(hold_out)
    truth = context.gold_labels[fitted, None] == np.arange(len(context.setup.task.classes))
    for block in context.features(context.gold_ids[fitted]).outputs(cache_outputs=True):
        yield block, truth[block.start : block.start + len(block.features)].astype(float)
