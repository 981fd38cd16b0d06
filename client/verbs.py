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
from fewfed.common.messages import Packet

_NONE = np.empty(0, np.int64)
_LABEL_RULES = {"top": most_confident, "balanced": by_quota}


def centre(visit: Visit) -> Packet:
    """The pool's soft count of each class, and the sum of its logits within each. `label` reuses the pass."""
    logits = visit.logits(visit.pool, remember=True).double()
    posteriors = logits.softmax(dim=1)
    return Packet({}, {"counts": posteriors.sum(dim=0).numpy(), "sums": (posteriors.T @ logits).numpy()})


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
    fitted = np.flatnonzero(visit.gold_folds >= (HELD_OUT_FOLDS if visit.fields["hold_out"] else 0)).tolist()
    examples = [Labelled(visit.gold, at, int(visit.gold_labels[at]), weight) for at in fitted]
    if len(ids):
        positions = np.searchsorted(visit.pool_ids, ids).tolist()
        examples += [
            Labelled(visit.pool, at, label) for at, label in zip(positions, labels.tolist(), strict=True)
        ]
    update = visit.setup.update.model_copy(update={"epochs": visit.fields["epochs"]})
    loss = (
        training.train(visit.classifier, examples, visit.arrays, update, visit.random, visit.watcher)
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


VERBS: dict[str, Callable[[Visit], Packet]] = {
    "centre": centre,
    "label": label,
    "train": train,
    "score": score,
}
