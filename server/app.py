"""The Flower ServerApp. Flower hides its failures from `flwr run`, so it leaves word in the run folder."""

import os
from pathlib import Path

from filelock import FileLock
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fewfed.common.errors import InputError, RunError
from fewfed.common.files import write_atomically
from fewfed.server.folder import RunFolder

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    folder = RunFolder(Path(str(context.run_config["out"])))
    write_atomically(folder.server_pid, str(os.getpid()).encode())
    try:
        with FileLock(folder.server_lock):
            _drive(folder, grid)
    except Exception as error:
        expected = isinstance(error, RunError | InputError | OSError)
        write_atomically(
            folder.failure, (str(error) if expected else f"The server failed: {error!r}.").encode()
        )
        raise


def _drive(folder: RunFolder, grid: Grid) -> None:
    from fewfed.common.models.kinds import build_classifier  # slow, so only once the launcher can watch us
    from fewfed.server.driver import Driver
    from fewfed.server.job import Job
    from fewfed.server.levels import Classifiers

    job = Job.model_validate_json(folder.job.read_bytes())
    classifier = build_classifier(job.source, job.recipe.task, job.recipe.tune)
    Driver(folder, job, grid, Classifiers.around(classifier, job.recipe)).run()
