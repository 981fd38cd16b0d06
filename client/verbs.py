"""What a device can be asked to do. Only numbers come back."""

import math
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from fewfed.client import training
from fewfed.client.label.balanced import by_quota
from fewfed.client.label.top import most_confident
from fewfed.client.training import Labelled
from fewfed.client.visit import Visit
from fewfed.common import moments
from fewfed.common.data.examples import HELD_OUT_FOLDS
from fewfed.common.features import Features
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


def sums(visit: Visit) -> Packet:
    """The moment head's sums over every example. Only the first request costs a pass."""

    def blocks(features: Features, labels: np.ndarray, folds: np.ndarray) -> Iterator[moments.Block]:
        for block in features.outputs(remember=True):
            rows = slice(block.start, block.start + len(block.features))
            logits = block.logits.numpy() if visit.setup.task.prompted else None
            yield moments.Block(block.features.numpy(), logits, labels[rows], folds[rows])

    unlabelled = np.full(len(visit.pool), -1), np.zeros(len(visit.pool), int)
    everything = chain(
        blocks(visit.gold, visit.gold_labels, visit.gold_folds), blocks(visit.pool, *unlabelled)
    )
    return Packet({}, moments.sums(visit.arrays, everything))


def label(visit: Visit, *, remember: bool = False) -> Packet:
    """Replace this device's pseudo labels, so that old mistakes do not last."""
    settings = visit.setup.label
    logits = visit.logits(visit.pool, remember=remember or settings.centred)
    percent = visit.fields.get("percent")
    count = settings.count if percent is None else math.floor(len(logits) * percent / 100)
    chosen, labels = _LABEL_RULES[settings.rule](logits.double().softmax(dim=1).numpy(), count)
    visit.snapshot = visit.snapshot | {"pseudo_ids": visit.pool_ids[chosen], "pseudo_labels": labels}
    return Packet({"pseudo": len(chosen)})


def teach(visit: Visit) -> Packet:
    """Label the pool with this model, and note how it does on the held-out labels, for `score` to compare."""
    visit.snapshot = visit.snapshot | {"teacher_errors": _brier(*_held_out(visit, remember=True))}
    teaching = visit.name in visit.fields["pools"] and visit.setup.label.rule != "none"
    return label(visit, remember=True) if teaching else Packet()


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
    """Sums over the held-out gold labels: of their probability, or of the gain on the teacher."""
    probabilities, truth = _held_out(visit)
    if visit.fields["measure"] == "chance":
        values = probabilities[truth]
    elif len(visit.snapshot.get("teacher_errors", _NONE)) == len(truth):
        values = visit.snapshot.get("teacher_errors", _NONE) - _brier(probabilities, truth)
    else:  # it missed the teacher, or has gained labels since
        values = np.empty(0)
    return Packet({"count": len(values), "sum": float(values.sum()), "squares": float(values @ values)})


def _held_out(visit: Visit, *, remember: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The model's probabilities on the validation fold, and a mask of the true classes."""
    held_out = np.flatnonzero(visit.gold_folds < HELD_OUT_FOLDS)
    logits = visit.logits(visit.features(visit.gold_ids[held_out]), remember=remember)
    return logits.double().softmax(dim=1).numpy(), visit.gold_labels[held_out, None] == np.arange(
        logits.shape[1]
    )


def _brier(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return ((probabilities - truth) ** 2).sum(axis=1)


def _fitted(visit: Visit) -> np.ndarray:
    """Positions of the gold examples that this request may learn from."""
    return np.flatnonzero(visit.gold_folds >= (HELD_OUT_FOLDS if visit.fields["hold_out"] else 0))


VERBS: dict[str, Callable[[Visit], Packet]] = {
    verb.__name__: verb for verb in (centre, sums, label, teach, train, score)
}
