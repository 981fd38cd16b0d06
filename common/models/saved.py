"""From a model's files, or a run's saved model, to the encoder that runs it."""

import gc
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

import numpy as np

from fewfed.common.errors import DamagedError, InputError, RunError, listed
from fewfed.common.files import new_folder
from fewfed.common.models.bundle import (
    GRAPHS,
    MODEL_FORMAT,
    TENSORS,
    graphs_in,
    read_description,
    read_members,
    read_tensors,
    write_model,
)
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.source import Pretrained, Source, find_recorded
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.schema import Task, Tune

# Named as text, so that a back end is imported only when one of its models is built.
BACKENDS = {
    "torch": "fewfed.common.backends.torch.build:build_classifier",
    "onnx": "fewfed.common.backends.onnx.encoder:build_encoder",
    "numpy": "fewfed.common.backends.numbers:NumberEncoder",
}
Result = TypeVar("Result")


def save_model(folder: Path, encoder: Encoder, model: Arrays) -> None:
    """Of an ensemble, `encoder` is the first member's."""
    for member in encoder.source.members:
        if member.graph and not (copy := folder / GRAPHS / member.graph[:16]).exists():
            with new_folder(copy) as draft:
                shutil.copytree(member.folder, draft, dirs_exist_ok=True)
    description = {
        "format": MODEL_FORMAT,
        "pretrained": Pretrained.model_validate(asdict(encoder.source)).model_dump(mode="json"),
        "task": encoder.task.model_dump() | ({} if encoder.source.prompt else {"prompt": True}),
        "tune": encoder.tune.model_dump(),
    }
    rest = {name: array for name, array in model.items() if name != "weights"}
    write_model(folder, description, encoder.named(model["weights"]) | rest)


def finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise RunError("The model's outputs are not finite. Train it again with a lower update.rate.")
    return logits


def load_model(run: Path, level: int | None = None, member: int = 0) -> tuple[Encoder, Arrays]:
    """One member, at one level: by default the deepest. The encoder holds the arrays."""
    description, pretrained = read_description(run), read_members(run)[member]
    tensors: Arrays = Parameters(read_tensors(run)).member(member)
    if not (source := find_recorded(pretrained, graphs_in(run))):
        name = pretrained.name
        raise InputError(f"{name} has changed since {run} was trained on it. Restore it, or retrain.")
    task, tune = Task.model_validate(description["task"]), Tune.model_validate(description["tune"])
    levelled = Parameters({name: tensors.pop(name) for name in list(tensors) if name.startswith(LEVEL)})
    lower = {int(name.split(".")[1]) for name in levelled}
    if level is not None and level != tune.depth and level not in lower:
        levels = ", ".join(map(str, sorted([tune.depth or 0, *lower], reverse=True)))
        remedy = f"Choose one of {levels}." if lower else "It has one model; leave the level out."
        raise InputError(f"{run} has no level {level}. {remedy}")
    level = tune.depth and Parameters(tensors).serving(level or tune.depth)
    tensors.pop("stand_ins", None)
    encoder = build_encoder(source, task, tune.at(level))
    if level and level in lower:
        model: Arrays = levelled.level(level)
    elif member:  # whose weights were never tuned, and are stored flat
        model = tensors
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


class Members:
    """A saved model's members, of which most have one. Unless `resident`, one is in memory at a time."""

    def __init__(self, run: Path, level: int | None = None, *, resident: bool = False) -> None:
        self._run, self._level, self._resident = run, level, resident
        self._count, self._held = len(read_members(run)), {0: load_model(run, level)}

    def each(self, work: Callable[[Encoder, Arrays], Result]) -> list[Result]:
        """In the members' order, though one that is in memory works first."""
        results = {}
        for at in sorted(range(self._count), key=lambda at: at not in self._held):
            if at not in self._held:
                if not self._resident:
                    self._held = {}
                    gc.collect()  # a torch model refers to itself
                self._held[at] = load_model(self._run, self._level, at)
            results[at] = work(*self._held[at])
        return [results[at] for at in range(self._count)]


def build_encoder(source: Source, task: Task, tune: Tune, seed: int = 0) -> Encoder:
    """`seed` initialises a built-in network."""
    if (backend := source.backend.partition(":")[0]) not in BACKENDS:
        raise InputError(
            f"The model runs on {source.backend!r}, and this version of fewfed has only {listed(BACKENDS)}. "
            "Install the version that trained it."
        )
    task = task if source.prompt else task.model_copy(update={"prompt": False})
    return resolve_name(BACKENDS[backend])(source, task, tune, seed)


def sentence_encoder(source: Source, task: Task) -> Encoder:
    """A model whose features are one vector for the task's columns."""
    return build_encoder(source, task.model_copy(update={"prompt": False}), Tune(rule="head"))
