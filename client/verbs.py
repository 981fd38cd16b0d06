"""What a device can be asked to do. Only numbers come back."""

import math
from collections.abc import Callable

import numpy as np

from fewfed.client import training
from fewfed.client.label.balanced import by_quota
from fewfed.client.label.top import most_confident
from fewfed.client.training import Labelled
from fewfed.client.visit import Visit
from fewfed.common.data.examples import HELD_OUT_FOLDS
from fewfed.common.head import apply_head
from fewfed.common.messages import Packet

_NONE = np.empty(0, np.int64)
_LABEL_RULES = {"top": most_confident, "balanced": by_quota}


def centre(visit: Visit) -> Packet:
    """The sums that `strategies.centring.head_of` describes. `label` reuses this pass over the pool."""
    classes, width = len(visit.setup.task.classes), visit.classifier.feature_width
    shapes = {"counts": classes, "logits": (classes, classes), "features": (classes, width), "squares": width}
    sums = {name: np.zeros(shape) for name, shape in shapes.items()}
    for block in visit.pool.outputs(remember=True) if visit.name in visit.fields["pools"] else []:
        posteriors = apply_head(visit.arrays, block.logits, block.features).double().softmax(dim=1).numpy()
        features = block.features.double().numpy()
        sums["counts"] += posteriors.sum(axis=0)
        sums["logits"] += posteriors.T @ block.logits.numpy()
        sums["features"] += posteriors.T @ features
        sums["squares"] += (features**2).sum(axis=0)

    fitted, gold_features = _fitted(visit), np.zeros((classes, width))
    for block in visit.features(visit.gold_ids[fitted]).outputs(remember=True):
        labels = visit.gold_labels[fitted[block.start : block.start + len(block.features)]]
        np.add.at(gold_features, labels, block.features.numpy())
    sums |= {
        "gold_counts": np.bincount(visit.gold_labels[fitted], minlength=classes),
        "gold_features": gold_features,
    }
    return Packet({}, {name: array.astype(np.float32) for name, array in sums.items()})


def label(visit: Visit) -> Packet:
    """Replace this device's pseudo labels, so that old mistakes do not last."""
    settings = visit.setup.label
    probabilities = visit.logits(visit.pool, remember=settings.centred).double().softmax(dim=1).numpy()
    percent = visit.fields.get("percent")
    count = settings.count if percent is None else math.floor(len(probabilities) * percent / 100)
    chosen, labels = _LABEL_RULES[settings.rule](probabilities, count)
    visit.snapshot = visit.snapshot | {"pseudo_ids": visit.pool_ids[chosen], "pseudo_labels": labels}
    return Packet({"pseudo": len(chosen)})


def train(visit: Visit) -> Packet:
    """Gold examples weigh more beside pseudo-labelled ones, and `count` says so."""
    ids, labels = visit.snapshot.get("pseudo_ids", _NONE), visit.snapshot.get("pseudo_labels", _NONE)
    weight = visit.fields.get("gold_weight", 1)
    examples = [
        Labelled(visit.gold, at, int(visit.gold_labels[at]), weight) for at in _fitted(visit).tolist()
    ]
    if len(ids):
        positions = np.searchsorted(visit.pool_ids, ids).tolist()
        examples += [
            Labelled(visit.pool, at, label) for at, label in zip(positions, labels.tolist(), strict=True)
        ]
    model = visit.arrays
    if visit.setup.label.centred and len(ids):
        # With this device's class shares already in the logits, training has no reason to learn them.
        counts = np.bincount([example.label for example in examples], minlength=len(visit.setup.task.classes))
        model = model | {"head_bias": model.get("head_bias", 0) + np.log(counts + 0.5)}
    update = visit.setup.update.model_copy(update={"epochs": visit.fields["epochs"]})
    loss = (
        training.train(visit.classifier, examples, model, update, visit.random, visit.watcher)
        if examples
        else 0
    )
    count = sum(example.weight for example in examples)
    return Packet({"count": count, "loss": loss}, {"weights": visit.classifier.weights()})


def score(visit: Visit) -> Packet:
    """Sums, over the held-out gold labels, of the probability that the model gives them."""
    held_out = np.flatnonzero(visit.gold_folds < HELD_OUT_FOLDS)
    logits = visit.logits(visit.features(visit.gold_ids[held_out]))
    chances = logits.double().softmax(dim=1).numpy()[np.arange(len(held_out)), visit.gold_labels[held_out]]
    return Packet({"count": len(held_out), "sum": float(chances.sum()), "squares": float(chances @ chances)})


def _fitted(visit: Visit) -> np.ndarray:
    """Positions of the gold examples that this request may learn from."""
    return np.flatnonzero(visit.gold_folds >= (HELD_OUT_FOLDS if visit.fields["hold_out"] else 0))


VERBS: dict[str, Callable[[Visit], Packet]] = {
    "centre": centre,
    "label": label,
    "train": train,
    "score": score,
}
