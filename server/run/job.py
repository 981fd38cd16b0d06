"""What the launcher hands to the driver, which may be in another process."""

from pathlib import Path

from pydantic import BaseModel

from fewfed.common.data.examples import Example
from fewfed.common.models.source import Source, public_name
from fewfed.common.protocol.config import ClientConfig, Member, Needed, Spending
from fewfed.common.recipe.schema import Recipe
from fewfed.common.stats.accounting import rho_of


class Joining(BaseModel, frozen=True):
    """How devices come to a run."""

    awaited: int = 0  # how many to wait for
    wait_s: float = 300
    real: bool = False
    roster: dict[int, str] = {}  # enrolled names by node, which outrank what a device calls itself
    light: list[str] = []  # the enrolled devices that have no torch
    skip_misfits: bool = False
    pods: list[dict[str, str]] = []  # those of the fleet's last run: each member's public key, by name
    regroup: bool = False  # deal new pods, without the devices whose absence stopped the run
    window: int | None = None  # of requests under way
    reserved: float | None = None  # the share of gold labels that is kept back


class Job(BaseModel, frozen=True):
    recipe: Recipe
    source: Source
    encoder: Source | None
    holders: list[str]  # that are emulated
    joining: Joining = Joining()
    test: list[Example]
    hidden: dict[str, list[int]]  # each emulated device's true classes, -1 if unknown; only ever reported
    data_digest: str
    began_at: float  # this launch, in seconds since the epoch
    inherited: bool = False  # whether it began from an earlier run
    layouts: list[str] | None = None  # of its classifiers
    token: str = ""  # names the run in devices' ledgers of privacy

    @property
    def setup(self) -> ClientConfig:
        source, encoder = self.source, self.encoder
        known: dict[str, object] = {"layouts": self.layouts}
        known |= {"needs": _needed(source), "encoder_needs": encoder and _needed(encoder)}
        known["others"] = [
            Member(
                fingerprint=each.fingerprint,
                model=public_name(each.name) if self.joining.real else None,
                needs=_needed(each),
            )
            for each in source.others
        ] or None
        if self.joining.real:
            known |= {"model": public_name(source.name), "encoder": encoder and public_name(encoder.name)}
            known |= {"reserved": self.joining.reserved}
        if epsilon := self.recipe.privacy.epsilon:
            known["spending"] = Spending(run=self.token, rho=rho_of(epsilon, self.recipe.privacy.delta))
        setup = ClientConfig.of(self.recipe, source.fingerprint, encoder.fingerprint if encoder else None)
        return setup.model_copy(update=known)


def _needed(source: Source) -> Needed:
    revision = None if Path(source.name).is_absolute() else source.revision
    return Needed(revision=revision, reading=source.reading, backend=source.backend, prompt=source.prompt)
