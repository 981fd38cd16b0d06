"""The moment head's sums, and the labelling with which tuning under it begins."""

from collections.abc import Iterator

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.client.handlers.fes import relabel
from fewfed.client.handlers.validation import note_teacher
from fewfed.common.models.features import Features
from fewfed.common.protocol import auto
from fewfed.common.protocol.message import Reply
from fewfed.common.protocol.model import Parameters
from fewfed.common.stats import moments

_GOLD_AT_ONCE = 2048  # rows whose logits are kept while each of an ensemble's models has its turn


def feature_moments(request: auto.FeatureMoments, context: RequestContext) -> auto.MomentSums:
    return moments.feature_moments(every_block(context), len(context.setup.task.classes))


def sum_classes(request: auto.SumClasses, context: RequestContext) -> auto.ClassSums:
    return moments.class_sums(request, every_block(context))


def score_blends(request: auto.ScoreBlends, context: RequestContext) -> auto.Scores:
    def logits(member: int, rows: slice) -> np.ndarray:
        own = context.under(request.refs[member], Parameters(context.model).member(member))
        gold = own.features(context.gold_ids[rows]), context.gold_labels[rows], context.gold_folds[rows]
        return moments.held_out_logits(request.panels[member], _blocks_of(*gold))

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for first in range(0, len(context.gold_ids), _GOLD_AT_ONCE):
            rows = slice(first, first + _GOLD_AT_ONCE)
            each = [logits(member, rows) for member in range(len(request.refs))]
            yield np.concatenate(each), context.gold_labels[rows]

    return moments.blend_scores(request.blends, batches())


def teach(request: auto.Teach, context: RequestContext) -> Reply:
    note_teacher(context)
    teaching = context.name in request.pools and context.setup.label.rule != "none"
    return Reply(envelope=relabel(context, cache_outputs=True)) if teaching else Reply()


def every_block(context: RequestContext) -> Iterator[moments.Block]:
    yield from _blocks_of(context.gold, context.gold_labels, context.gold_folds)
    reached, size = 0, len(context.pool)
    for block in _blocks_of(context.pool, np.full(size, -1), np.zeros(size, int)):
        reached += len(block.x)
        yield block
    if reached < size:  # were it to get further next time, two totals would differ by its rows alone
        context.snapshot = context.snapshot | {"kept_ids": context.pool_ids[:reached]}


def _blocks_of(features: Features, labels: np.ndarray, folds: np.ndarray) -> Iterator[moments.Block]:
    for block in features.outputs(cache_outputs=True):
        rows = slice(block.start, block.start + len(block.features))
        logits = block.logits if features.encoder.task.prompted else None
        yield moments.Block(block.features, logits, labels[rows], folds[rows])
