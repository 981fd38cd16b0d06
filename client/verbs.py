"""What a device can be asked to do. Only numbers come back."""

from collections.abc import Callable

import numpy as np

from fewfed.client import training
from fewfed.client.label.top import most_confident
from fewfed.client.training import Labelled
from fewfed.client.visit import Visit
from fewfed.common.messages import Packet

_NONE = np.empty(0, np.int64)


def label(visit: Visit) -> Packet:
    """Replace this device's pseudo labels, so that old mistakes do not last."""
    probabilities = visit.logits(visit.pool).softmax(dim=1).numpy()
    chosen = np.sort(most_confident(probabilities, visit.fields["count"]))
    pseudo = {"pseudo_ids": visit.pool_ids[chosen], "pseudo_labels": probabilities[chosen].argmax(axis=1)}
    visit.snapshot = visit.snapshot | pseudo
    return Packet({"pseudo": len(chosen)})


def train(visit: Visit) -> Packet:
    examples = [Labelled(visit.gold, at, label) for at, label in enumerate(visit.gold_labels.tolist())]
    ids, labels = visit.snapshot.get("pseudo_ids", _NONE), visit.snapshot.get("pseudo_labels", _NONE)
    positions = np.searchsorted(visit.pool_ids, ids).tolist()
    examples += [
        Labelled(visit.pool, at, label) for at, label in zip(positions, labels.tolist(), strict=True)
    ]
    update = visit.setup.update.model_copy(update={"epochs": visit.fields["epochs"]})
    loss = training.train(visit.classifier, examples, visit.arrays, update, visit.random, visit.watcher)
    return Packet({"count": len(examples), "loss": loss}, {"weights": visit.classifier.weights()})


VERBS: dict[str, Callable[[Visit], Packet]] = {"label": label, "train": train}
