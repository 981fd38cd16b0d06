"""A run's saved model: what was trained, and the name of the pretrained model under it."""

import hashlib
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from fewfed.common.errors import InputError, RunError
from fewfed.common.files import FORMAT, write_atomically
from fewfed.common.messages import LEVEL, Arrays
from fewfed.common.models.bundle import DESCRIPTION, TENSORS, read_description, read_tensors
from fewfed.common.models.classifier import Classifier
from fewfed.common.models.features import Features
from fewfed.common.models.kinds import build_classifier
from fewfed.common.models.source import find_model
from fewfed.common.portable.head import apply_head
from fewfed.common.recipe.schema import Task, Tune


def save_model(folder: Path, classifier: Classifier, model: Arrays) -> None:
    source = classifier.source
    description = {
        "format": FORMAT,
        "pretrained": {"name": source.name, "revision": source.revision, "fingerprint": source.fingerprint},
        "task": classifier.task.model_dump(),
        "tune": classifier.tune.model_dump(),
    }
    head = {name: np.asarray(array, order="C") for name, array in model.items() if name != "weights"}
    write_atomically(folder / TENSORS, safetensors.numpy.save(classifier.named(model["weights"]) | head))
    write_atomically(folder / DESCRIPTION, json.dumps(description, indent=2).encode() + b"\n")


def model_sha256(model: Arrays) -> str:
    digest = hashlib.sha256()
    for name in sorted(model):
        digest.update(model[name].tobytes())
    return digest.hexdigest()


def logits_of(features: Features, model: Arrays, *, remember: bool = False) -> torch.Tensor:
    """[texts, outputs], under the weights that the classifier holds and `model`'s head."""
    blocks = [
        apply_head(model, block.logits, block.features) for block in features.outputs(remember=remember)
    ]
    if not all(block.isfinite().all() for block in blocks):
        raise RunError("The model's outputs are not finite. Train it again with a lower update.rate.")
    return torch.cat(blocks) if blocks else torch.empty(0, features.classifier.task.outputs)


def probabilities(features: Features, model: Arrays) -> np.ndarray:
    return logits_of(features, model).softmax(dim=1).numpy()


def load_model(run: Path, level: int | None = None) -> tuple[Classifier, Arrays]:
    """Of one level: by default the deepest. The classifier holds the arrays."""
    description = read_description(run)
    pretrained = description["pretrained"]
    tensors = read_tensors(run)
    source = find_model(pretrained["name"], pretrained["revision"])
    if source.fingerprint != pretrained["fingerprint"]:
        raise InputError(f"{source.name} has changed since {run} was trained on it. Restore it, or retrain.")
    task, tune = Task.model_validate(description["task"]), Tune.model_validate(description["tune"])
    lower = {
        int(name.removeprefix(LEVEL)): tensors.pop(name) for name in list(tensors) if name.startswith(LEVEL)
    }
    if level is not None and level != tune.depth and level not in lower:
        levels = ", ".join(map(str, sorted([tune.depth or 0, *lower], reverse=True)))
        remedy = f"Choose one of {levels}." if lower else "It has one model; leave the level out."
        raise InputError(f"{run} has no level {level}. {remedy}")
    classifier = build_classifier(source, task, tune.at(level or tune.depth))
    if level in lower:
        model = {"weights": lower[level]}
    else:
        weights = np.concatenate([tensors.pop(name).ravel() for name in classifier.trainable])
        model = tensors | {"weights": weights}
    classifier.load(model)
    return classifier, model
