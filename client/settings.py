"""What a device's owner decides. No request can change it."""

from pathlib import Path

from pydantic import BaseModel

from fewfed.common.errors import InputError
from fewfed.common.models.source import Source
from fewfed.common.recipe.schema import Task
from fewfed.common.recipe.setup import Setup


class DeviceSettings(BaseModel, frozen=True):
    name: str
    folder: Path
    model: Source
    encoder: Source | None = None  # for the representative filter
    board: str
    threads: int | None
    cache_folder: Path | None  # one that others share
    cache_limit_bytes: int
    progress_file: Path
    own: Setup | None = None  # of a device that is fed; an emulated one has none
    identity: str | None = None  # likewise; it tells a restarted device from another of the same name

    @property
    def live(self) -> bool:
        return bool(self.own and self.own.stream.capacity)

    def check(self, setup: Setup) -> None:
        """Whether this device can serve a run."""
        if setup.fingerprint != self.model.fingerprint:
            raise InputError("its pretrained model differs from the server's; install the same one")
        if self.own and (key := mismatch(self.own.task, setup.task)):
            raise InputError(f"its recipe and the server's differ in the task's {key}; make them the same")
        if self.own and self.live != bool(setup.stream.capacity):
            has = "has a stream, and the run has none" if self.live else "has no stream, and the run has one"
            raise InputError(f"its recipe {has}; give both the same method")


def mismatch(first: Task, second: Task) -> str | None:
    """What would keep examples that were stored for one task from serving the other."""
    keys = ["columns", "classes", "range", "kind", "length", "scale"]
    return next((key for key in keys if getattr(first, key) != getattr(second, key)), None)
