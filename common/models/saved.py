"""A run's saved model: what was trained, and the name of the pretrained model under it."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from fewfed.common.backends.torch.classifier import Classifier
from fewfed.common.errors import DamagedError, InputError, RunError
from fewfed.common.models.bundle import (
    MODEL_FORMAT,
    TENSORS,
    Pretrained,
    read_description,
    read_tensors,
    write_model,
)
from fewfed.common.models.features import Features
from fewfed.common.models.kinds import build_classifier
from fewfed.common.models.source import find_recorded
from fewfed.common.portable.head import apply_head
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.schema import Task, Tune


def save_model(folder: Path, classifier: Classifier, model: Arrays) -> None:
    description = {
        "format": MODEL_FORMAT,
        "pretrained": Pretrained.model_validate(asdict(classifier.source)).model_dump(mode="json"),
        "task": classifier.task.model_dump(),
        "tune": classifier.tune.model_dump(),
    }
    tensors = {classifier.own_name(name): part for name, part in classifier.named(model["weights"]).items()}
    write_model(folder, description, tensors | {name: model[name] for name in model if name != "weights"})


def logits_of(features: Features, model: Arrays, *, cache_outputs: bool = False) -> torch.Tensor:
    """[texts, outputs], under the weights that the classifier holds and `model`'s head."""
    blocks = [
        apply_head(model, block.logits, block.features)
        for block in features.outputs(cache_outputs=cache_outputs)
    ]
    if not all(block.isfinite().all() for block in blocks):
        raise RunError("The model's outputs are not finite. Train it again with a lower update.rate.")
    return torch.cat(blocks) if blocks else torch.empty(0, features.classifier.task.outputs)


def probabilities(features: Features, model: Arrays) -> np.ndarray:
    return logits_of(features, model).softmax(dim=1).numpy()


def load_model(run: Path, level: int | None = None) -> tuple[Classifier, Arrays]:
    """Of one level: by default the deepest. The classifier holds the arrays."""
    description = read_description(run)
    pretrained, tensors = Pretrained.model_validate(description["pretrained"]), read_tensors(run)
    if not (source := find_recorded(**dict(pretrained))):
        raise InputError(
            f"{pretrained.name} has changed since {run} was trained on it. Restore it, or retrain."
        )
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
        tensors = {classifier.own_name(name): array for name, array in tensors.items()}
        for name, shape in classifier.shapes.items():
            if name not in tensors or tensors[name].shape != shape:
                raise DamagedError(
                    f"{run / 'model' / TENSORS} lacks the tensor {name} as this version of transformers "
                    "lays the model out. Install the version that trained it, or train it again."
                )
        weights = np.concatenate([tensors.pop(name).ravel() for name in classifier.shapes])
        model = tensors | {"weights": weights}
    classifier.load(model)
    return classifier, model
