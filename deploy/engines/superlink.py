"""Real devices, behind a SuperLink that runs on this machine."""

from contextlib import suppress
from dataclasses import dataclass

from fewfed.common.errors import InputError, RunError
from fewfed.common.flower.control import Control
from fewfed.common.recipe.schema import Recipe
from fewfed.deploy.engines.engine import Engine
from fewfed.deploy.engines.processes import follow, start_worker
from fewfed.deploy.processes.group import ProcessGroup
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.deploy.workflows.dataset import Dataset, fleet_dataset
from fewfed.server.handover import Handover
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job, Joining
from fewfed.server.run.models import Models


@dataclass
class SuperLink(Engine):
    control: Control  # on loopback, since the ServerApp shares the run folder with us
    awaited: int | None = None
    wait_s: float = 120
    skip_misfits: bool = False

    def dataset(self, recipe: Recipe) -> Dataset:
        return fleet_dataset(recipe)

    def check(self, dataset: Dataset, models: Models) -> None:
        if not self.control.is_up:
            raise InputError(
                f"No SuperLink listens on port {self.control.port} of this machine. Start "
                "flower-superlink, and give --superlink its --port, not the port that devices dial."
            )

    def joining(self, dataset: Dataset) -> Joining:
        return Joining(
            awaited=self.awaited or 1, wait_s=self.wait_s, real=True, skip_misfits=self.skip_misfits
        )

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        with ProcessGroup(folder.logs) as group:
            worker, socket = None, group.scratch / "server.sock"
            for settings in settings_of(folder, job):  # the server's labels, if it has any
                start_worker(group, settings, socket)
                group.wait(socket.exists, "the worker for the server's labels")
                worker = str(socket)
            run_id = self.control.submit(Handover(out=str(folder.path), worker=worker).leave())
            try:
                needs = "which needs fewfed beside the SuperLink, the same user as this command and its /tmp,"
                group.wait(folder.server_pid.exists, f"the ServerApp, {needs}")
                follow(folder, group, list(group.children), "See the SuperLink's log.", self.control)
            except (KeyboardInterrupt, RunError):
                with suppress(RunError):
                    if self.control.is_up and not folder.failure.exists():
                        self.control.stop(run_id)
                raise
