"""From a model's files, or a run's saved model, to the encoder that runs it."""

from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from fewfed.common.errors import DamagedError, InputError, RunError, listed
from fewfed.common.models.bundle import MODEL_FORMAT, TENSORS, read_description, read_tensors, write_model
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.features import Features
from fewfed.common.models.source import Pretrained, Source, find_recorded
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.schema import Task, Tune

# Named as text, so that a back end is imported only when one of its models is built.
BACKENDS = {
    "torch": "fewfed.common.backends.torch.build:build_classifier",
    "numpy": "fewfed.common.backends.numbers:NumberEncoder",
}


def save_model(folder: Path, encoder: Encoder, model: Arrays) -> None:
    description = {
        "format": MODEL_FORMAT,
        "pretrained": Pretrained.model_validate(asdict(encoder.source)).model_dump(mode="json"),
        "task": encoder.task.model_dump(),
        "tune": encoder.tune.model_dump(),
    }
    rest = {name: array for name, array in model.items() if name != "weights"}
    write_model(folder, description, encoder.named(model["weights"]) | rest)


def logits_of(features: Features, model: Arrays, *, cache_outputs: bool = False) -> np.ndarray:
    """`Features.logits`, for predictions that a person will see."""
    if not np.isfinite(logits := features.logits(model, cache_outputs=cache_outputs)).all():
        raise RunError("The model's outputs are not finite. Train it again with a lower update.rate.")
    return logits


def load_model(run: Path, level: int | None = None) -> tuple[Encoder, Arrays]:
    """Of one level: by default the deepest. The encoder holds the arrays."""
    description = read_description(run)
    pretrained, tensors = Pretrained.model_validate(description["pretrained"]), read_tensors(run)
    if not (source := find_recorded(pretrained)):
        name = pretrained.name
        raise InputError(f"{name} has changed since {run} was trained on it. Restore it, or retrain.")
    task, tune = Task.model_validate(description["task"]), Tune.model_validate(description["tune"])
    names = [name for name in tensors if name.startswith(LEVEL)]
    lower = {int(name.removeprefix(LEVEL)): tensors.pop(name) for name in names}
    if level is not None and level != tune.depth and level not in lower:
        levels = ", ".join(map(str, sorted([tune.depth or 0, *lower], reverse=True)))
        remedy = f"Choose one of {levels}." if lower else "It has one model; leave the level out."
        raise InputError(f"{run} has no level {level}. {remedy}")
    encoder = build_encoder(source, task, tune.at(level or tune.depth))
    if level in lower:
        model = {"weights": lower[level]}
    else:
        tensors = {encoder.own_name(name): array for name, array in tensors.items()}
        for name, shape in encoder.shapes.items():
            if name not in tensors or tensors[name].shape != shape:
                raise DamagedError(
                    f"{run / 'model' / TENSORS} lacks the tensor {name} as this version of transformers "
                    "lays the model out. Install the version that trained it, or train it again."
                )
        parts = [tensors.pop(name).ravel() for name in encoder.shapes]
        model = tensors | {"weights": np.concatenate([np.empty(0, np.float32), *parts])}
    encoder.load(model)
    return encoder, model


def build_encoder(source: Source, task: Task, tune: Tune, seed: int = 0) -> Encoder:
    """`seed` initialises a built-in network."""
    if source.backend not in BACKENDS:
        raise InputError(
            f"The model runs on {source.backend!r}, and this version of fewfed has only {listed(BACKENDS)}. "
            "Install the version that trained it."
        )
    return resolve_name(BACKENDS[source.backend])(source, task, tune, seed)


def sentence_encoder(source: Source, task: Task) -> Encoder:
    """A model whose features are one vector for the task's columns."""
    return build_encoder(source, task.model_copy(update={"prompt": False}), Tune(rule="head"))
