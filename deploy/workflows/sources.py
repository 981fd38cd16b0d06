"""The pretrained models of a run. One that continues another reads them as that one did."""

from pathlib import Path

from fewfed.common.errors import InputError
from fewfed.common.models.bundle import read_description
from fewfed.common.models.source import Pretrained, Source, find_model, find_recorded
from fewfed.common.recipe.schema import Recipe
from fewfed.server.run.job import Job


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
