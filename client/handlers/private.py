"""The sums of a private run, before the device's `Budget` adds their noise."""

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.common.portable.head import softmax
from fewfed.common.protocol.private import NoisySums, SumPrivately
from fewfed.common.stats.moments import unit_rows


def sum_privately(request: SumPrivately, context: RequestContext) -> NoisySums:
    """It heeds no filter and no deadline, under which one example would decide whether another counts."""
    context = context.unbuffered()
    pool = np.union1d(context.store.pool(), np.array(context.labels.blank, np.int64))
    labels = np.concatenate([context.gold_labels, np.full(len(pool), -1)])
    total = sums_of(request, np.empty((0, context.encoder.feature_width)), labels[:0])
    features = context.features(np.concatenate([context.gold_ids, pool]))
    for block in features.outputs(cache_outputs=True, alone=True):
        total += sums_of(request, block.features, labels[block.start :][: len(block.features)])
    return NoisySums(sums=total)


def sums_of(request: SumPrivately, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Whatever the request holds, each row stays within the sensitivity and none raises an error."""
    f, ones = features.astype(float), np.ones((len(features), 1))
    axis, teacher = request.axis.real, request.teacher.real  # a complex softmax has no bound
    with np.errstate(all="ignore"):
        if not teacher.size:
            return ones.T @ np.hstack([_finite(unit_rows(f)), ones])
        rows = np.hstack([_finite(unit_rows(f - np.outer(f @ axis, axis))), ones])
        soft = _finite(softmax(rows @ teacher))
    gold = labels[:, None] == np.arange(soft.shape[1])
    return np.hstack([gold, soft * (labels[:, None] < 0)]).T @ rows


def _finite(rows: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows, 0)
