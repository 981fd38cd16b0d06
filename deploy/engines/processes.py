"""A run's workers and its ServerApp, as processes."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import RunError
from fewfed.deploy.processes.group import ProcessGroup, alive
from fewfed.deploy.processes.running import environment, worker_command
from fewfed.server.run.folder import RunFolder


def start_worker(group: ProcessGroup, settings: DeviceSettings, socket_file: Path) -> None:
    """An emulated device's, or the one for the server's labels."""
    settings_file = settings.folder / "settings.json"
    settings_file.write_text(settings.model_dump_json(), "utf-8")
    command = worker_command(settings_file, socket_file)
    group.start(f"worker-{settings.name}", command, environment(group.scratch))


def follow(
    folder: RunFolder,
    group: ProcessGroup,
    vital: Sequence[str],
    hint: str,
    check: Callable[[], None] = lambda: None,
) -> None:
    """A device may die, and the driver goes on without it. The server's side may not."""
    server = int(folder.server_pid.read_text())
    while True:
        running = alive(server)
        if folder.summary.exists():
            return
        if folder.failure.exists():
            raise RunError(folder.failure.read_text("utf-8"))
        if not running:
            raise RunError(f"The ServerApp died. {hint}")
        group.require_running(vital)
        check()
        time.sleep(0.2)
