"""What a run takes from an earlier one: how its models are read and, with `--from`, its weights."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from fewfed.common.data.examples import class_finder
from fewfed.common.errors import InputError
from fewfed.common.models.bundle import read_description, read_tensors
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.saved import load_model
from fewfed.common.models.source import Pretrained, Source, find_model, find_recorded
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.schema import Recipe
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models

_REMEDY = "Give both the same, or leave --from out."


def sources_of(recipe: Recipe, resumed: Job | None, earlier: Path | None) -> tuple[Source, Source | None]:
    """The model, and the encoder of `keep.encoder`. `earlier` is the run of `--from`."""
    if resumed:
        return _again(resumed.source), resumed.encoder and _again(resumed.encoder)
    encoder = find_model(recipe.keep.encoder) if recipe.keep.encoder else None
    return _under(earlier, recipe) if earlier else find_model(recipe.model, recipe.revision), encoder


def _again(before: Source) -> Source:
    if source := find_recorded(before):
        return source
    raise InputError(f"{before.name} has changed since the run began. Restore it, or use a new --out.")


def _under(run: Path, recipe: Recipe) -> Source:
    before = Pretrained.model_validate(read_description(run)["pretrained"])
    revision = recipe.revision or (before.revision if before.name == recipe.model else None)
    if source := find_recorded(before.model_copy(update={"name": recipe.model, "revision": revision})):
        return source
    raise InputError(
        f"{run} was trained from {before.name}, and this recipe's model is another. "
        "Give both the same, or leave --from out."
    )


def inherited(run: Path, models: Models, say: Callable[[str], None]) -> Arrays:
    """Every tensor that both runs train. A head in closed form is fitted afresh."""
    main, (before, arrays) = models.main, load_model(run)
    if not main.source.pretrained and before.task.shape != main.task.shape:
        raise InputError(f"{run} read other columns than this recipe does. {_REMEDY}")
    if before.task.categories != main.task.categories:
        raise InputError(f"{run} read other words in task.categories than this recipe does. {_REMEDY}")
    class_of = class_finder(main.task)
    kept = {class_of(name) for name in before.task.classes}
    if new := [name for name in main.task.classes if name not in kept]:
        say(f"New classes since {run}: {', '.join(new)}")
    if dropped := [name for name in before.task.classes if class_of(name) is None]:
        say(f"Classes dropped since {run}: {', '.join(dropped)}")
    model = models.loaded() | {"weights": _carried(before, main)}
    model |= {name: arrays[name] for name in ("statistics", "input_scale") if name in model}
    for depth, encoder in models.lower.items():
        source = load_model(run, depth)[0] if f"{LEVEL}{depth}" in read_tensors(run) else before
        model[f"{LEVEL}{depth}"] = _carried(source, encoder)
    return model


def _carried(before: Encoder, now: Encoder) -> np.ndarray:
    """A head's rows follow their class, and a label word's bias its token. A new class starts as the mean."""
    old, weights = before.named(before.weights()), now.weights()
    class_of = class_finder(now.task)
    for name, tensor in now.named(weights).items():
        if name not in old:
            continue
        if name.startswith("head.") and now.task.labels and before.task.labels:
            rows = {class_of(each): row for each, row in zip(before.task.classes, old[name], strict=True)}
            tensor[:] = [rows.get(each, old[name].mean(axis=0)) for each in now.task.classes]
        elif name == "word_bias":
            biases = dict(zip(before.label_tokens, old[name], strict=True))
            tensor[:] = [biases.get(token, old[name].mean()) for token in now.label_tokens]
        elif old[name].shape == tensor.shape:
            tensor[...] = old[name]
    return weights
