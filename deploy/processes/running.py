"""Starting Flower's processes and our worker, and following a run through them."""

import os
import socket
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.errors import RunError
from fewfed.common.flower import commands as flower
from fewfed.deploy.processes.group import ProcessGroup, alive
from fewfed.server.run.folder import RunFolder

_START_S = 300


def start_worker(group: ProcessGroup, settings: DeviceSettings, socket_file: Path) -> None:
    """An emulated device's, or the one for the server's labels."""
    settings_file = settings.folder / "settings.json"
    settings_file.write_text(settings.model_dump_json(), "utf-8")
    group.start(
        f"worker-{settings.name}", worker_command(settings_file, socket_file), environment(group.scratch)
    )


def worker_command(settings_file: Path, socket_file: Path) -> list[str]:
    return [sys.executable, "-m", "fewfed.client.worker", str(settings_file), str(socket_file)]


def environment(home: Path) -> dict[str, str]:
    return {
        **os.environ,
        **flower.QUIET,
        "FLWR_HOME": str(home),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
        # Flower starts its own children by bare name.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "no_proxy": flower.LOOPBACK,
        "NO_PROXY": flower.LOOPBACK,
        "OMP_WAIT_POLICY": "PASSIVE",  # workers share cores, so idle threads must not spin
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(2**21),  # or freed activations stay resident
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
    }


def reserve_port(reservations: ExitStack) -> int:
    """A bound socket that never listens keeps its port from other runs, yet lets our server share it."""
    held = reservations.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((flower.LOOPBACK, 0))
    port = held.getsockname()[1]
    if sys.platform != "linux":  # only Linux allows the sharing
        held.close()
    return port


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((flower.LOOPBACK, port)) == 0


def wait(ready: Callable[[], bool], group: ProcessGroup, what: str) -> None:
    give_up = time.monotonic() + _START_S
    while not ready():
        _require_running(group, list(group.children))
        if time.monotonic() > give_up:
            raise RunError(f"Gave up waiting for {what} to start after {_START_S} s.")
        time.sleep(0.1)


def _require_running(group: ProcessGroup, names: Sequence[str]) -> None:
    for name in names:
        if (status := group.children[name].poll()) is not None:
            raise RunError(f"The process {name} ended with status {status}. See {group.log(name)}.")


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
        _require_running(group, vital)
        check()
        time.sleep(0.2)
