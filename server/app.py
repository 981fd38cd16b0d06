"""The Flower ServerApp. Flower hides its failures from `flwr run`, so it leaves word in the run folder."""

import os
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from filelock import FileLock
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fewfed.common.errors import InputError, RunError
from fewfed.common.files import write_atomically
from fewfed.common.protocol.worker_socket import relayed
from fewfed.server.driver import Driver
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.service import FleetService
from fewfed.server.handover import Handover
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.models import Models

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    told = Handover.take(str(context.run_config["ticket"]))
    threading.Thread(target=_end_with, args=[told.launcher], daemon=True).start()
    if told.fleet:
        FleetService(FleetFolder(Path(told.fleet)), grid).run()
    elif told.out:
        serve_run(RunFolder(Path(told.out)), grid, Path(told.worker) if told.worker else None)


def serve_run(folder: RunFolder, grid: Grid, own_worker: Path | None = None) -> None:
    """`own_worker` is the socket of the one that holds the server's labels, if it is not on the grid."""
    write_atomically(folder.server_pid, str(os.getpid()).encode())
    try:
        with FileLock(folder.server_lock):
            job, own = folder.read_job(), partial(relayed, own_worker) if own_worker else None
            Driver(folder, job, grid, Models.of(job.source, job.recipe), own).run()
    except Exception as error:
        expected = isinstance(error, RunError | InputError | OSError)
        reason = str(error) if expected else f"The server failed: {error!r}."
        write_atomically(folder.failure, reason.encode())
        raise


def _end_with(launcher: int) -> None:
    """A SuperLink would keep us going without it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
