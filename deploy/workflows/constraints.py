"""What light devices, a frozen model and a memory budget change in a recipe before its run begins."""

from bisect import bisect_right
from itertools import cycle

from fewfed.common.boards import BOARDS
from fewfed.common.errors import InputError, listed
from fewfed.common.models.saved import build_encoder
from fewfed.common.models.source import Source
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
    head_only = Tune(rule="head", depth=recipe.tune.depth)
    return recipe.changed(rounds=0, tune=head_only) if recipe.frozen else recipe


def within_budget(recipe: Recipe, source: Source) -> Recipe:
    """Under `tune.rule = "plan"`, give up full layers, then bias-only ones, until a worker fits."""
    budget, tune = recipe.budget.memory_bytes, recipe.tune
    while budget is not None:
        encoder = build_encoder(source, recipe.task, tune)
        if (needed := encoder.worker_bytes(recipe.update.batch)) <= budget:
            break
        if (smaller := _smaller(tune, encoder.tuned_depth)) is None:
            advice = "" if tune.rule == "plan" else ', set tune.rule = "plan"'
            raise InputError(
                f"budget.memory_bytes is {budget}, and the smallest budget that would work is {needed}. "
                f"Raise it{advice}, or choose a smaller model."
            )
        tune = smaller
    return _deepest(recipe.changed(tune=tune), source)


def _deepest(recipe: Recipe, source: Source) -> Recipe:
    """With `tune.most_layers` lowered to what fits."""
    budget, tune = recipe.budget.memory_bytes, recipe.tune
    if budget is None or not recipe.may_deepen or tune.layers == "all":
        return recipe

    def needed(layers: int) -> int:
        plan = tune.model_copy(update={"layers": layers})
        return build_encoder(source, recipe.task, plan).worker_bytes(recipe.update.batch)

    more = range(tune.layers + 1, build_encoder(source, recipe.task, tune.deepened()).tuned_depth + 1)
    if not more or needed(more[-1]) <= budget:
        return recipe
    most = tune.layers + bisect_right(more, budget, key=needed)
    return recipe.changed(tune=tune.model_copy(update={"most_layers": most}))


def _smaller(tune: Tune, depth: int) -> Tune | None:
    if tune.rule != "plan" or (depth, tune.full_layers) == (1, 0):
        return None
    full = min(depth, tune.full_layers)
    return tune.model_copy(update={"full_layers": full - 1} if full else {"layers": depth - 1})
