"""What the launcher hands to the driver, which may be in another process."""

from pydantic import BaseModel

from fewfed.common.data.examples import Example
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Recipe


class Job(BaseModel, frozen=True):
    recipe: Recipe
    source: Source
    encoder: Source | None
    holders: list[str]  # that are emulated
    awaited: int = 0  # how many to wait for
    test: list[Example]
    hidden: dict[str, list[int]]  # each emulated device's true classes, -1 if unknown; only ever reported
    data_digest: str
    began_at: float  # this launch, in seconds since the epoch
