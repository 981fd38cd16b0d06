"""What a device's owner decides. No request can change it."""

import math
from pathlib import Path

import psutil
from pydantic import BaseModel

from fewfed.common.boards import Board, profile_of
from fewfed.common.models.source import Source
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.consent import Consent
from fewfed.common.recipe.schema import Positive, PositiveOrNone, Section, Share


class Limits(Section):
    cpu_share: Share = 1.0  # of all cores
    max_celsius: Positive = 80.0
    daily_energy_j: PositiveOrNone = None
    train_when_underpowered: bool = False

    def lifted_unsaid(self, before: "Limits") -> list[str]:
        """For each limit that these lift only by leaving it out, a line of TOML that would say so."""
        keys = "cpu_share", "max_celsius", "daily_energy_j"
        usual = {key: getattr(self, key) or math.inf for key in keys if key not in self.model_fields_set}
        return [
            f"{key} = {value}" for key, value in usual.items() if (getattr(before, key) or math.inf) < value
        ]


class DeviceSettings(BaseModel, frozen=True):
    name: str
    folder: Path
    board: str
    model: Source | None = None
    encoder: Source | None = None  # for the representative filter
    approved: list[str] = []  # further models that it may load: Hub names and folders
    threads: int | None = None
    cache_folder: Path | None = None  # one that others share
    cache_limit_bytes: int = 2_000_000_000
    progress_file: Path

    # Of a real device.
    identity: str | None = None  # tells a restarted device from another of the same name
    own: ClientConfig | None = None  # from its owner's recipe
    data: Path | None = None
    encoding: str = "utf-8"
    limits: Limits = Limits()
    consent: Consent = Consent()
    system: Path = Path("/")  # where its sensors are

    # Of an emulated one.
    gflops: float | None = None  # in place of its board's speed
    modelled: bool = False  # whether deadlines count its board's time
    throttled: bool = False  # whether it also takes that time
    inherited: bool = False  # whether its cache began with an earlier run's

    @property
    def real(self) -> bool:
        return bool(self.identity or self.own)

    @property
    def live(self) -> bool:
        return bool(self.own and self.own.stream.capacity)

    @property
    def thread_count(self) -> int:
        return self.threads or default_threads()

    @property
    def profile(self) -> Board:
        return profile_of(self.board, self.gflops)


def default_threads() -> int:
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 4
    return min(4, usable, psutil.cpu_count(logical=False) or 1)
