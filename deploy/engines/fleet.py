"""Real devices, behind a SuperLink on this machine: your own, or a fleet's."""

import shlex
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fewfed.common.errors import InputError, PodError, RunError
from fewfed.common.files import acquired
from fewfed.common.flower.control import Control
from fewfed.common.models.bundle import bundle_id, bundle_of, graphs_in, read_members, read_task
from fewfed.common.protocol.consent import SMALLEST_POD
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Confusions
from fewfed.common.recipe.schema import Recipe
from fewfed.common.stats.measures import kappa_of
from fewfed.deploy.engines.engine import Engine, follow, start_worker
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.processes.group import ProcessGroup
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.deploy.workflows.dataset import Dataset, fleet_dataset
from fewfed.server.fleet.folder import FleetFolder, Pods
from fewfed.server.fleet.publishing import delivery_text, levels_in, publish, verdict
from fewfed.server.fleet.runs import recorded
from fewfed.server.fleet.tasks import ask_devices, assessment, confusions_in, require_up
from fewfed.server.handover import Handover
from fewfed.server.run.checkpoint import cohort_of
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job, Joining
from fewfed.server.run.models import Models
from fewfed.strategies.core.exchange import Total


@dataclass
class SuperLink(Engine):
    control: Control  # on loopback, since the ServerApp shares the run folder with us
    asked: Joining  # on the command line, where to await none means the default

    def dataset(self, recipe: Recipe) -> Dataset:
        return fleet_dataset(recipe)

    def check(self, dataset: Dataset, models: Models) -> None:
        if not self.control.is_up:
            raise InputError(
                f"No SuperLink listens on port {self.control.port} of this machine. Start "
                "flower-superlink, and give --superlink its --port, not the port that devices dial."
            )

    def joining(self, dataset: Dataset) -> Joining:
        return self.asked.model_copy(update={"awaited": self.asked.awaited or 1})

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
            except (KeyboardInterrupt, RunError) as error:
                with suppress(RunError):
                    if self.control.is_up and not folder.failure.exists():
                        self.control.stop(run_id)
                if str(error).startswith(PodError.OPENING):
                    raise PodError(str(error)) from None
                raise


class FleetEngine(SuperLink):
    def __init__(self, folder: FleetFolder, asked: Joining) -> None:
        super().__init__(enrolment.control_of(folder), asked)
        self._fleet = folder

    def check(self, dataset: Dataset, models: Models) -> None:
        if all(each.revoked for each in self._fleet.enrolled().values()):
            raise InputError(f"{self._fleet.path} has no devices. Add one with `fewfed fleet add`.")
        require_up(self._fleet)

    def claimed(self) -> AbstractContextManager[object]:
        return acquired(self._fleet.lock("run"), f"Another run is using {self._fleet.path}. Wait for it.")

    def recorded(self, folder: RunFolder, job: Job) -> AbstractContextManager[object]:
        return recorded(self._fleet, folder, job)

    def joining(self, dataset: Dataset) -> Joining:
        roster, reserved = self._fleet.roster(), dataset.recipe.publish.held_out
        own = {
            "awaited": self.asked.awaited or len(roster),
            "roster": roster,
            "reserved": reserved,
            "pods": self._fleet.pods() if _in_fleets_pods(dataset.recipe) else [],
        }
        enrolled = self._fleet.enrolled().values()
        own["light"] = sorted(each.name for each in enrolled if each.light and not each.revoked)
        return self.asked.model_copy(update=own)

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        try:
            super().run(folder, job, models)
        finally:
            # The next run should have them, even if this one is given up.
            if _in_fleets_pods(job.recipe) and (pods := cohort_of(folder).pods):
                self._fleet.save(Pods(pods=pods))

    def finish(self, folder: RunFolder, job: Job) -> None:
        summary = folder.read_summary()
        if summary["publication"] is None:
            if _in_fleets_pods(job.recipe):
                self._fleet.save(Pods(pods=cohort_of(folder).pods))
            earned, reason, skill = self._judged(folder, job)
            if earned:
                publication = publish(self._fleet, folder.path, skill, reason)
                text = f"published, since {reason}. {delivery_text(self._fleet, publication)}"
            else:
                command = shlex.join(["fewfed", "fleet", "publish", str(self._fleet.path), str(folder.path)])
                text = f"not published, since {reason}. To publish it anyway: {command}"
            summary["publication"] = {"published": earned, "reason": reason, "verdict": text, "skill": skill}
            folder.write_summary(summary)

    def _judged(self, folder: RunFolder, job: Job) -> tuple[bool, str, float | None]:
        """Whether to publish, why, and the model's skill on all gold labels."""
        task, current = job.recipe.task, self._fleet.published()
        if job.recipe.privacy.epsilon:  # scores on devices' labels would leave without noise
            reason = "a private run compares no models" if current else "the fleet had no other model"
            return current is None, reason, None
        assessed = partial(self._assessed, folder, job)
        ours = assessed(folder.path, levels_in(folder))
        skill = kappa_of(ours.sums.fitted + ours.sums.reserved)
        if current is None or current.id == bundle_id(bundle_of(folder.path)):
            return True, "the fleet had no other model", skill
        if read_task(self._fleet.model(current.id)).shape != task.shape:
            return False, "the current model reads other columns, so the two cannot be compared", skill
        theirs = assessed(self._fleet.model(current.id), current.levels, ours.senders)
        if theirs.senders.keys() != ours.senders.keys():  # no device can be taken out of a masked total
            ours = assessed(folder.path, levels_in(folder), theirs.senders)
        if theirs.senders.keys() != ours.senders.keys():
            return False, "devices kept leaving while the two models were compared", skill
        return *verdict(ours.sums, theirs.sums, current.skill), skill

    def _assessed(
        self,
        folder: RunFolder,
        job: Job,
        model: Path,
        levels: dict[str, int],
        names: Collection[str] | None = None,
    ) -> Total[Confusions]:
        """The server's own labels are added to the devices' total."""
        from fewfed.client.device import Device
        from fewfed.client.model_cache import ModelCache

        task = job.recipe.task
        request, layout = assessment(model, task, job.joining.reserved or 0), Confusions.layout_for(task)
        total = confusions_in(ask_devices(self._fleet, request, levels, names), task, folder.say)
        parts = [total.sums.arrays()]
        for settings in settings_of(folder, job):
            approved = [*map(str, graphs_in(model)), *(each.name for each in read_members(model))]
            own = settings.model_copy(update={"approved": approved})
            reply = Payload.from_bytes(Device(own, ModelCache(), None).answer(request.to_bytes()))
            if reply.error:
                raise RunError(f"The server's own labels could not score {model}: {reply.error}.")
            parts.append(reply.arrays)
        return Total(total.senders, Confusions.total(parts, layout))


def _in_fleets_pods(recipe: Recipe) -> bool:
    """A private run may deal larger ones for itself, since its totals are all noised."""
    return recipe.privacy.min_pod == SMALLEST_POD
