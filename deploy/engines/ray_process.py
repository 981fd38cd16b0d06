"""The process behind engine `ray`: `python -m fewfed.deploy.engines.ray_process RUN`."""

import os
import sys
import traceback
from functools import cache
from importlib import import_module
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation

from fewfed.client.device import Device
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.deploy.engines.inline import node_of
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.server.app import serve_run
from fewfed.server.run.folder import RunFolder


@cache
def actor_state(run: Path) -> tuple[list[DeviceSettings], ModelCache]:
    """An actor plays any device, from that device's folder, with one copy of the model."""
    folder = RunFolder(run)
    return settings_of(folder, folder.read_job()), ModelCache(shared=True)


def answer(run: Path, message: Message, context: Context) -> Message:
    devices, model_cache = actor_state(run)
    return node_of(Device(devices[int(context.node_config["partition-id"])], model_cache, None))(message)


def main(run: Path) -> None:
    devices, server, client = actor_state(run)[0], ServerApp(), ClientApp()
    server.main()(lambda grid, _: serve_run(RunFolder(run), grid))
    client.train()(lambda message, context: answer(run, message, context))
    resources = {"num_cpus": devices[0].thread_count, "num_gpus": 0}
    try:
        run_simulation(server, client, len(devices), backend_config={"client_resources": resources})  # type: ignore[dict-item]
    except Exception:  # if Ray has died, the ServerApp's thread would wait for its devices for hours
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    # Under its real name, so that actors import these functions and keep their cache between messages.
    import_module(__spec__.name).main(Path(sys.argv[1]))
