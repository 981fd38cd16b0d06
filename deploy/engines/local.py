"""Engine `local`: a real SuperLink, and a SuperNode and worker per device, on loopback."""

from collections.abc import Sequence
from contextlib import ExitStack

import psutil

from fewfed.client.settings import DeviceSettings
from fewfed.common import flower
from fewfed.common.errors import InputError
from fewfed.common.link import SOCKET_VARIABLE
from fewfed.common.models.classifier import Classifier
from fewfed.deploy.engines.processes import ProcessGroup
from fewfed.deploy.engines.running import (
    environment,
    follow,
    listening,
    reserve_port,
    submit,
    wait,
    worker_command,
)
from fewfed.server.folder import RunFolder
from fewfed.server.job import Job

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


def run_local(folder: RunFolder, job: Job, devices: Sequence[DeviceSettings]) -> None:
    with ProcessGroup(folder.logs) as group, ExitStack() as reservations:
        fleet_port, control_port, *node_ports = (reserve_port(reservations) for _ in range(len(devices) + 2))
        home = group.scratch / "server"
        group.start("superlink", flower.superlink_command(fleet_port, control_port), environment(home))
        sockets = [group.scratch / f"{at}.sock" for at in range(len(devices))]
        for settings, path in zip(devices, sockets, strict=True):
            settings_file = settings.folder / "settings.json"
            settings_file.write_text(settings.model_dump_json(), "utf-8")
            group.start(f"worker-{settings.name}", worker_command(settings_file, path), environment(home))

        wait(lambda: listening(fleet_port) and listening(control_port), group, "the SuperLink")
        group.start("server", flower.superexec_command(control_port), environment(home))
        submit(flower.submit_command(home, f"{flower.LOOPBACK}:{control_port}", folder.path), group, home)
        wait(lambda: all(path.exists() for path in sockets), group, "the workers")
        for settings, path, port in zip(devices, sockets, node_ports, strict=True):
            variables = environment(path.with_suffix("")) | {SOCKET_VARIABLE: str(path)}
            group.start(
                f"supernode-{settings.name}",
                flower.supernode_command(f"{flower.LOOPBACK}:{fleet_port}", port),
                variables,
            )
        wait(lambda: folder.server_pid.exists() and all(map(listening, node_ports)), group, "Flower")
        follow(folder, group, ["superlink", "server"], f"See {group.log('server')}.")
