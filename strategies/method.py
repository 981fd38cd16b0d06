"""From a recipe to its stages."""

from dataclasses import replace

from fewfed.common.recipe.schema import Recipe
from fewfed.strategies.stage import Stage
from fewfed.strategies.training import Averaging, Gold, Pseudo

# Gold labels are so few that all who hold some can train in each round.
_GOLD_DEVICES, _PSEUDO_DEVICES = 32, 5


def stages_of(recipe: Recipe) -> list[Stage]:
    return [_stage(recipe, name, last=at == len(recipe.stages)) for at, name in enumerate(recipe.stages, 1)]


def _stage(recipe: Recipe, name: str, *, last: bool) -> Stage:
    averaging = Averaging(
        recipe.round.devices or _PSEUDO_DEVICES, recipe.update.epochs, recipe.seed, recipe.merge
    )
    if name == "gold":
        averaging = replace(
            averaging, devices=recipe.round.devices or _GOLD_DEVICES, epochs=recipe.update.gold_epochs
        )
        return Gold(recipe.rounds if last else recipe.round.gold_rounds, averaging, warm_up=not last)
    return Pseudo(recipe.rounds, averaging, recipe.label)
