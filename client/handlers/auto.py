"""The moment head's sums, and the labelling with which tuning under it begins."""

from collections.abc import Iterator

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.fes import relabel
from fewfed.client.handlers.validation import note_teacher
from fewfed.common.protocol.auto import ClassSums, FeatureMoments, MomentSums, SumClasses, Teach
from fewfed.common.protocol.message import Reply
from fewfed.common.stats import moments


def feature_moments(request: FeatureMoments, context: RequestContext) -> MomentSums:
    return moments.feature_moments(_blocks(context), len(context.setup.task.classes))


def sum_classes(request: SumClasses, context: RequestContext) -> ClassSums:
    return moments.class_sums(request, _blocks(context))


def teach(request: Teach, context: RequestContext) -> Reply:
    note_teacher(context)
    teaching = context.name in request.pools and context.setup.label.rule != "none"
    return Reply(envelope=relabel(context, cache_outputs=True)) if teaching else Reply()


def _blocks(context: RequestContext) -> Iterator[moments.Block]:
    unlabelled = context.pool, np.full(len(context.pool), -1), np.zeros(len(context.pool), int)
    for features, labels, folds in [(context.gold, context.gold_labels, context.gold_folds), unlabelled]:
        for block in features.outputs(cache_outputs=True):
            rows = slice(block.start, block.start + len(block.features))
            logits = block.logits if context.setup.task.prompted else None
            yield moments.Block(block.features, logits, labels[rows], folds[rows])
