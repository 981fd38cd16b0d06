"""The deepest layer plan that fits a memory budget."""

from bisect import bisect_right

from fewfed.common.errors import InputError
from fewfed.common.models.saved import build_encoder
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Recipe, Tune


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
