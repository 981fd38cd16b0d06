"""The sums behind `strategies.fes.centring`. Both verbs, and `label`, share one pass over the examples."""

from collections.abc import Iterator

import numpy as np

from fewfed.client.visit import Visit
from fewfed.common.messages import Packet
from fewfed.common.models.features import Outputs
from fewfed.common.portable.head import apply_head
from fewfed.common.sketch import sketch_of

Sorted = Iterator[tuple[Outputs, np.ndarray]]  # blocks of examples, each with its share in every class


def centre(visit: Visit) -> Packet:
    """The sums that `strategies.fes.centring.head_of` describes."""
    classes, width = len(visit.setup.task.classes), visit.classifier.feature_width
    shapes = {"counts": classes, "logits": (classes, classes), "features": (classes, width), "squares": width}
    shapes |= {"gold_counts": classes, "gold_features": (classes, width)}
    sums = {name: np.zeros(shape) for name, shape in shapes.items()}
    gold = list(_gold(visit))
    for block, posteriors in _pool(visit) if visit.fields["pools"] else gold:
        features = block.features.double().numpy()
        sums["counts"] += posteriors.sum(axis=0)
        sums["logits"] += posteriors.T @ block.logits.numpy()
        sums["features"] += posteriors.T @ features
        sums["squares"] += (features**2).sum(axis=0)
    for block, truth in gold:
        sums["gold_counts"] += truth.sum(axis=0)
        sums["gold_features"] += truth.T @ block.features.numpy()
    return Packet({}, {name: array.astype(np.float32) for name, array in sums.items()})


def sketch(visit: Visit) -> Packet:
    """Of the same examples' scatter about the classes' `means`, in units of `scale`."""
    means, scale = visit.arrays["means"], visit.arrays["scale"]
    total = sketch_of(means[:0])
    for block, posteriors in _pool(visit) if visit.fields["pools"] else _gold(visit):
        total += sketch_of((block.features.numpy() - posteriors @ means) / scale)
    return Packet({}, {"sketch": total.astype(np.float32)})


def _pool(visit: Visit) -> Sorted:
    for block in visit.pool.outputs(remember=True) if visit.name in visit.fields["pools"] else []:
        yield block, apply_head(visit.arrays, block.logits, block.features).softmax(dim=1).numpy()


def _gold(visit: Visit) -> Sorted:
    truth = visit.gold_labels[visit.fitted, None] == np.arange(len(visit.setup.task.classes))
    for block in visit.features(visit.gold_ids[visit.fitted]).outputs(remember=True):
        yield block, truth[block.start : block.start + len(block.features)].astype(float)
