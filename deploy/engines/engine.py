"""What a run needs of an engine, and the engines by name."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from pkgutil import resolve_name

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import InputError, RunError, suggest
from fewfed.common.flower.control import Control
from fewfed.common.recipe.schema import Recipe
from fewfed.deploy.processes.group import ProcessGroup, alive, environment, worker_command
from fewfed.deploy.workflows.dataset import Dataset, load_dataset
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job, Joining
from fewfed.server.run.models import Models

_EMULATING = {"local": "local:Local", "inline": "inline:Inline", "ray": "ray:Ray"}
_OUTAGE_S = 90  # Flower fails a run after one of about a minute


class Engine:
    """The defaults are those of an engine that emulates its devices."""

    name: str | None = None  # None for real devices
    window: int | None = None

    def dataset(self, recipe: Recipe) -> Dataset:
        return load_dataset(recipe)

    def check(self, dataset: Dataset, models: Models) -> None:
        """Refuse what could not run."""

    def claimed(self) -> AbstractContextManager[object]:
        """Held while the run lasts."""
        return nullcontext()

    def joining(self, dataset: Dataset) -> Joining:
        return Joining(awaited=len(dataset.shares), window=self.window)

    def recorded(self, folder: RunFolder, job: Job) -> AbstractContextManager[object]:
        """Held around `run` and `finish`."""
        return nullcontext()

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        """Until the folder has a summary."""
        raise NotImplementedError

    def finish(self, folder: RunFolder, job: Job) -> None:
        """What follows training. It may be cut off, and called again."""


def engine_named(name: str) -> Engine:
    if name not in _EMULATING:
        raise InputError(f"Unknown engine {name!r}. {suggest(name, _EMULATING)}")
    return resolve_name(f"fewfed.deploy.engines.{_EMULATING[name]}")()


def start_worker(group: ProcessGroup, settings: DeviceSettings, socket_file: Path) -> None:
    """An emulated device's, or the one for the server's labels."""
    settings_file = settings.folder / "settings.json"
    settings_file.write_text(settings.model_dump_json(), "utf-8")
    command = worker_command(settings_file, socket_file)
    group.start(f"worker-{settings.name}", command, environment(group.scratch))


def follow(
    folder: RunFolder, group: ProcessGroup, vital: Sequence[str], hint: str, control: Control | None = None
) -> None:
    """A device may die, and a SuperLink of the operator's may restart. The server's side may do neither."""
    server, heard_at = int(folder.server_pid.read_text()), time.monotonic()
    while True:
        running = alive(server)
        if folder.summary.exists():
            return
        if folder.failure.exists():
            raise RunError(folder.failure.read_text("utf-8"))
        if not running:
            raise RunError(f"The ServerApp died. {hint}")
        group.require_running(vital)
        if control is None or control.is_up:
            heard_at = time.monotonic()
        elif time.monotonic() > heard_at + _OUTAGE_S:
            raise RunError(f"The SuperLink has been down for {_OUTAGE_S} s. Start it again.")
        time.sleep(0.2)
