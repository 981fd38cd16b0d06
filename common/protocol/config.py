"""The part of a recipe that devices are sent. It names no path."""

from typing import Annotated

from pydantic import BaseModel, Field

from fewfed.common.portable.reading import Reading
from fewfed.common.recipe import schema

COMMIT = "^[0-9a-f]{40}$"


class Needed(BaseModel, frozen=True):
    """A pretrained model as the server has it."""

    revision: Annotated[str, Field(pattern=COMMIT)] | None = None  # on the Hub
    reading: Reading
    backend: str = "torch"
    prompt: bool = True


class Member(BaseModel, frozen=True):
    """One that follows an ensemble's first."""

    fingerprint: str
    model: str | None = None
    needs: Needed


class Spending(BaseModel, frozen=True):
    """What a run with `privacy.epsilon` may cost a device, however often it is resumed."""

    run: Annotated[str, Field(max_length=32)]
    rho: schema.Positive


class ClientConfig(schema.Section):
    fingerprint: str  # of the pretrained model, which the device must already have
    seed: int
    precision: str
    task: schema.Task
    stream: schema.Stream
    keep: schema.Keep
    label: schema.Label
    tune: schema.Tune
    update: schema.Update
    personal: schema.Personal = schema.Personal()
    model: str | None = None  # its name, by which a device can tell whether its owner approves of fetching it
    encoder: str | None = None  # likewise, of `keep.encoder`
    reserved: float | None = None  # the share of gold labels that is kept back for publishing
    needs: Needed | None = None  # of the model; a device's own recipe leaves it to the device's copy
    encoder_needs: Needed | None = None
    others: list[Member] | None = None
    layouts: list[str] | None = None  # of the flat vectors, one for each level or member
    spending: Spending | None = None

    @classmethod
    def of(
        cls, recipe: schema.Recipe, fingerprint: str, encoder_fingerprint: str | None = None
    ) -> "ClientConfig":
        shared = [name for name, field in cls.model_fields.items() if field.default is not None]
        sections = {name: getattr(recipe, name) for name in shared if name != "fingerprint"}
        sections["keep"] = recipe.keep.model_copy(update={"encoder": encoder_fingerprint})
        sections["stream"] = recipe.stream.model_copy(update={"period": period_of(recipe)})
        return cls(fingerprint=fingerprint, **sections)


def period_of(recipe: schema.Recipe) -> int:
    return recipe.stream.period or recipe.rounds or 1
