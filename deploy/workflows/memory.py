"""The deepest layer plan that fits a memory budget."""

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
    return recipe.changed(tune=tune)


def _smaller(tune: Tune, depth: int) -> Tune | None:
    if tune.rule != "plan" or (depth, tune.full_layers) == (1, 0):
        return None
    full = min(depth, tune.full_layers)
    return tune.model_copy(update={"full_layers": full - 1} if full else {"layers": depth - 1})
