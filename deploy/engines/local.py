"""Engine `local`: a real SuperLink, and a SuperNode and worker per device, on loopback."""

from contextlib import ExitStack

import psutil

from fewfed.common.boards import FLOWER_BYTES
from fewfed.common.errors import InputError
from fewfed.common.files import write_atomically
from fewfed.common.flower import commands as flower
from fewfed.common.flower.control import Control, listening
from fewfed.common.flower.credentials import loopback_credentials, new_node_key
from fewfed.common.protocol.worker_socket import SOCKET_VARIABLE
from fewfed.deploy.engines.engine import Engine, follow, start_worker
from fewfed.deploy.processes.group import ProcessGroup, environment, reserve_port
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.server.handover import Handover
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models


class Local(Engine):
    name = "local"

    def check(self, dataset: Dataset, models: Models) -> None:
        """Workers map one file of frozen weights, so it counts once."""
        devices, frozen = len(dataset.shares), models.main.frozen_bytes
        worker = max(each.worker_bytes(dataset.recipe.update.batch) for each in models.members)
        each = FLOWER_BYTES + worker - frozen
        needed = frozen + (devices + 1) * each
        if needed > (available := psutil.virtual_memory().available):
            raise InputError(
                f"Engine local needs about {needed / 1e9:.1f} GB for {devices} devices, and "
                f"{available / 1e9:.1f} GB is free. Use --engine inline, which gives the same model."
            )

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        devices = settings_of(folder, job, throttled=True)
        with ProcessGroup(folder.logs) as group, ExitStack() as reservations:
            fleet_port, control_port = reserve_port(reservations), reserve_port(reservations)
            node_ports = [reserve_port(reservations) for _ in devices]
            address, variables = f"{flower.LOOPBACK}:{fleet_port}", environment(group.scratch / "server")
            credentials = loopback_credentials(group.scratch / "credentials")
            control = Control(control_port, credentials / flower.AUTHORITY)
            group.start("superlink", flower.superlink_command(address, control_port, credentials), variables)
            sockets = [group.scratch / f"{at}.sock" for at in range(len(devices))]
            for settings, path in zip(devices, sockets, strict=True):
                start_worker(group, settings, path)

            group.wait(lambda: listening(fleet_port) and listening(control_port), "the SuperLink")
            group.start("server", flower.executor_command(control_port, credentials), variables)
            control.submit(Handover(out=str(folder.path)).leave())
            group.wait(lambda: all(path.exists() for path in sockets), "the workers")
            for settings, path, port in zip(devices, sockets, node_ports, strict=True):
                variables = environment(path.with_suffix("")) | {SOCKET_VARIABLE: str(path)}
                private, public = new_node_key()
                write_atomically(key := path.with_suffix(".key"), private, 0o600)
                control.register(public)
                command = flower.supernode_command(address, port, credentials, control.authority, key)
                group.start(f"supernode-{settings.name}", command, variables)
            group.wait(lambda: folder.server_pid.exists() and all(map(listening, node_ports)), "Flower")
            follow(folder, group, ["superlink", "server"], f"See {group.log('server')}.")
