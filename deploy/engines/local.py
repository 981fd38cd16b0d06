"""Engine `local`: a real SuperLink, and a SuperNode and worker per device, on loopback."""

import os
import re
import socket
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import psutil

from fewfed.client.device import DeviceSettings
from fewfed.client.link import SOCKET_VARIABLE
from fewfed.common import flower
from fewfed.common.errors import InputError, RunError
from fewfed.common.models.classifier import Classifier
from fewfed.deploy.engines.processes import ProcessGroup, alive
from fewfed.server.folder import RunFolder
from fewfed.server.job import Job

_START_S = 300
_FLOWER_BYTES, _TORCH_BYTES = 350e6, 350e6  # per device, beside the model
_COPIES_OF_TRAINED = 10  # gradients, optimiser state, and messages on their way


def check_memory(holders: int, classifier: Classifier) -> None:
    """Workers map one file of frozen weights, so it counts once."""
    frozen, trained = (
        sum(tensor.nbytes for tensor in classifier.parameters() if tensor.requires_grad == moving)
        for moving in (False, True)
    )
    needed = frozen + (holders + 1) * (_FLOWER_BYTES + _TORCH_BYTES + _COPIES_OF_TRAINED * trained)
    if needed > (available := psutil.virtual_memory().available):
        raise InputError(
            f"Engine local needs about {needed / 1e9:.1f} GB for {holders} devices, and "
            f"{available / 1e9:.1f} GB is free. Use --engine inline, which gives the same model."
        )


def run_local(folder: RunFolder, job: Job, devices: Sequence[DeviceSettings], classifier: Classifier) -> None:
    folder.server_pid.unlink(missing_ok=True)
    folder.failure.unlink(missing_ok=True)
    with ProcessGroup(folder.logs) as group, ExitStack() as reservations:
        fleet_port, control_port, *node_ports = (_reserve_port(reservations) for _ in range(len(devices) + 2))
        home = group.scratch / "server"
        group.start("superlink", flower.superlink_command(fleet_port, control_port), _environment(home))
        sockets = [group.scratch / f"{at}.sock" for at in range(len(devices))]
        for settings, path in zip(devices, sockets, strict=True):
            settings_file = settings.folder / "settings.json"
            settings_file.write_text(settings.model_dump_json(), "utf-8")
            command = [sys.executable, "-m", "fewfed.client.worker", str(settings_file), str(path)]
            group.start(f"worker-{settings.name}", command, _environment(home))

        _wait(lambda: _listening(fleet_port) and _listening(control_port), group, "the SuperLink")
        group.start("server", flower.superexec_command(control_port), _environment(home))
        _submit(flower.submit_command(home, control_port, folder.path), group, home)
        _wait(lambda: all(path.exists() for path in sockets), group, "the workers")
        for settings, path, port in zip(devices, sockets, node_ports, strict=True):
            environment = _environment(path.with_suffix("")) | {SOCKET_VARIABLE: str(path)}
            group.start(f"supernode-{settings.name}", flower.supernode_command(fleet_port, port), environment)
        _wait(lambda: folder.server_pid.exists() and all(map(_listening, node_ports)), group, "Flower")
        _follow(folder, group)


def _environment(home: Path) -> dict[str, str]:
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


def _reserve_port(reservations: ExitStack) -> int:
    """A bound socket that never listens keeps its port from other runs, yet lets our server share it."""
    held = reservations.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((flower.LOOPBACK, 0))
    port = held.getsockname()[1]
    if sys.platform != "linux":  # only Linux allows the sharing
        held.close()
    return port


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((flower.LOOPBACK, port)) == 0


def _submit(command: list[str], group: ProcessGroup, home: Path) -> None:
    """`flwr run` exits 0 when it is refused, so read what it printed."""
    group.log("submit").unlink(missing_ok=True)
    submission = group.start("submit", command, _environment(home))
    del group.children["submit"]  # it is meant to exit
    _wait(lambda: submission.poll() is not None, group, "flwr run")
    if not re.search(rb'"success":\s*true', group.log("submit").read_bytes()):
        raise RunError(f"Flower refused the run. See {group.log('submit')}.")


def _wait(ready: Callable[[], bool], group: ProcessGroup, what: str) -> None:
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


def _follow(folder: RunFolder, group: ProcessGroup) -> None:
    """A device may die, and the driver goes on without it. The server's side may not."""
    server = int(folder.server_pid.read_text())
    while True:
        running = alive(server)
        if folder.summary.exists():
            return
        if folder.failure.exists():
            raise RunError(folder.failure.read_text("utf-8"))
        if not running:
            raise RunError(f"The ServerApp died. See {group.log('server')}.")
        _require_running(group, ["superlink", "server"])
        time.sleep(0.2)
