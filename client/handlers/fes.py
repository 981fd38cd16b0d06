"""The sums behind `strategies.fes.centring`. Both verbs, and `label`, share one pass over the examples."""

from collections.abc import Iterator

import numpy as np

from fewfed.client.context import RequestContext
from fewfed.common.models.features import Outputs
from fewfed.common.portable.head import apply_head
from fewfed.common.protocol.payload import Payload
from fewfed.common.stats.sketch import sketch_of

Sorted = Iterator[tuple[Outputs, np.ndarray]]  # blocks of examples, each with its share in every class


def centre(context: RequestContext) -> Payload:
    """The sums that `strategies.fes.centring.head_of` describes."""
    classes, width = len(context.setup.task.classes), context.classifier.feature_width
    shapes = {"counts": classes, "logits": (classes, classes), "features": (classes, width), "squares": width}
    shapes |= {"gold_counts": classes, "gold_features": (classes, width)}
    sums = {name: np.zeros(shape) for name, shape in shapes.items()}
    gold = list(_gold(context))
    for block, posteriors in _pool(context) if context.fields["pools"] else gold:
        features = block.features.double().numpy()
        sums["counts"] += posteriors.sum(axis=0)
        sums["logits"] += posteriors.T @ block.logits.numpy()
        sums["features"] += posteriors.T @ features
        sums["squares"] += (features**2).sum(axis=0)
    for block, truth in gold:
        sums["gold_counts"] += truth.sum(axis=0)
        sums["gold_features"] += truth.T @ block.features.numpy()
    return Payload({}, {name: array.astype(np.float32) for name, array in sums.items()})


def sketch(context: RequestContext) -> Payload:
    """Of the same examples' scatter about the classes' `means`, in units of `scale`."""
    means, scale = context.arrays["means"], context.arrays["scale"]
    total = sketch_of(means[:0])
    for block, posteriors in _pool(context) if context.fields["pools"] else _gold(context):
        total += sketch_of((block.features.numpy() - posteriors @ means) / scale)
    return Payload({}, {"sketch": total.astype(np.float32)})


def _pool(context: RequestContext) -> Sorted:
    for block in context.pool.outputs(cache_outputs=True) if context.name in context.fields["pools"] else []:
        yield block, apply_head(context.arrays, block.logits, block.features).softmax(dim=1).numpy()


def _gold(context: RequestContext) -> Sorted:
    truth = context.gold_labels[context.fitted, None] == np.arange(len(context.setup.task.classes))
    for block in context.features(context.gold_ids[context.fitted]).outputs(cache_outputs=True):
        yield block, truth[block.start : block.start + len(block.features)].astype(float)
