"""What a run takes from an earlier one: how its models are read and, with `--from`, its weights."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from fewfed.common.data.examples import class_finder
from fewfed.common.errors import InputError, listed
from fewfed.common.models.bundle import read_members, read_tensors
from fewfed.common.models.choice import source_for
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.saved import load_model
from fewfed.common.models.source import Source, ensemble, find_model, find_recorded, on_onnx
from fewfed.common.protocol.payload import LEVEL, Arrays
from fewfed.common.recipe.reading import following
from fewfed.common.recipe.schema import Recipe
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models

_REMEDY = "Give both the same, or leave --from out."


def continuing(recipe: Recipe, resumed: Recipe | None, earlier: Path | None) -> Recipe:
    """What it leaves to the defaults stays as the run before had it, since those may have changed."""
    if not resumed:
        return following(recipe, read_members(earlier)[0].name) if earlier else recipe
    backend = resumed.backend if recipe.backend == "auto" else recipe.backend
    names = resumed.task.names if recipe.task.names is None and not recipe.model else recipe.task.names
    task = recipe.task.model_copy(update={"names": names})
    tune = recipe.tune if resumed.tune.most_layers else recipe.tune.model_copy(update={"most_layers": None})
    return recipe.changed(model=recipe.model or resumed.model, backend=backend, task=task, tune=tune)


def sources_of(
    recipe: Recipe, resumed: Job | None, earlier: Path | None, graphs: Sequence[Path] = ()
) -> tuple[Source, Source | None]:
    """The model, and the encoder of `keep.encoder`. `earlier` is the run of `--from`."""
    if resumed:
        source = ensemble(_again(each, graphs) for each in resumed.source.members)
        return source, resumed.encoder and _again(resumed.encoder, ())
    encoder = find_model(recipe.keep.encoder) if recipe.keep.encoder else None
    found = [_under(earlier, recipe, name) for name in recipe.models] if earlier else []
    return source_for(recipe, found), encoder


def _again(before: Source, graphs: Sequence[Path]) -> Source:
    if source := find_recorded(before, graphs):
        return source
    raise InputError(f"{before.name} has changed since the run began. Restore it, or use a new --out.")


def _under(run: Path, recipe: Recipe, name: str) -> Source:
    """A member that an ensemble has gained since is read as its makers declare."""
    members = read_members(run)
    for before in members:
        revision = recipe.revision or (before.revision if before.name == name else None)
        backend = "torch" if on_onnx(before.backend) else before.backend
        changes = {"name": name, "revision": revision, "backend": backend, "prompt": True}
        if source := find_recorded(before.model_copy(update=changes)):
            return source
    if len(recipe.models) > 1:
        return find_model(name)
    names = listed(each.name for each in members)
    raise InputError(f"{run} was trained from {names}, and this recipe's model is another. {_REMEDY}")


def inherited(run: Path, models: Models, say: Callable[[str], None]) -> Arrays:
    """Every tensor that both runs train. A head in closed form is fitted afresh."""
    main, fingerprints = models.main, [each.fingerprint for each in read_members(run)]
    same = main.source.fingerprint in fingerprints
    before, arrays = load_model(run, member=fingerprints.index(main.source.fingerprint) if same else 0)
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
    if models.others or main.source.graph:
        if before.shapes and len(fingerprints) == 1:
            say(f"This run's model is frozen, so it takes none of the weights that {run} tuned.")
        return models.loaded()
    if models.deep and before.shapes.keys() & (models.deep.shapes.keys() - main.shapes.keys()):
        main = models.deep  # or what its lower layers have learnt would be lost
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
