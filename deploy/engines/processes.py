"""A run's workers and its ServerApp, as processes."""

import time
from collections.abc import Sequence
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import RunError
from fewfed.common.flower.control import Control
from fewfed.deploy.processes.group import ProcessGroup, alive
from fewfed.deploy.processes.running import environment, worker_command
from fewfed.server.run.folder import RunFolder

_OUTAGE_S = 90  # Flower fails a run after one of about a minute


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
