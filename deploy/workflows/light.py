"""What light devices, and a frozen model, change in a recipe before its run begins."""

from itertools import cycle

from fewfed.common.boards import BOARDS
from fewfed.common.errors import InputError, listed
from fewfed.common.protocol.payload import SERVER
from fewfed.common.recipe.schema import CLOSED_FORM, NETWORKS, Recipe, Tune
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.server.run.job import Joining


def for_light_devices(dataset: Dataset, joining: Joining) -> Recipe:
    """If any device has no torch, all take the light path, so that all can serve the one model."""
    recipe, emulated = dataset.recipe, sorted(dataset.shares.keys() - {SERVER})
    boards = zip(emulated, cycle(recipe.split.board or []))
    light = joining.light or [name for name, board in boards if BOARDS[board].light]
    if not light or recipe.models[0] in CLOSED_FORM:
        return recipe
    if recipe.needs_gradients:
        fault, remedy = f"The method {recipe.method} trains by gradients", 'Choose "auto"'
    elif recipe.models[0] in NETWORKS:
        fault, remedy = f"{recipe.model} runs on torch", "Choose another model"
    elif "torch" in recipe.backends:
        fault, remedy = "The recipe asks for torch", "Remove backend and precision"
    else:
        return recipe.changed(backend="onnx")
    if joining.real and joining.skip_misfits:
        return recipe
    without = "go on without them by adding --skip-misfits" if joining.real else "change split.board"
    raise InputError(
        f"{fault}, and these light devices have no torch: {listed(light)}. {remedy}, or {without}."
    )


def untuned(recipe: Recipe) -> Recipe:
    return (
        recipe.changed(rounds=0, tune=Tune(rule="head", depth=recipe.tune.depth)) if recipe.frozen else recipe
    )
