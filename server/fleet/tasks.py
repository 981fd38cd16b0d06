"""Ask a fleet's devices to score a model on their own gold labels, through its service."""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from fewfed.common.errors import InputError, RunError
from fewfed.common.files import write_atomically
from fewfed.common.models.bundle import bundle_of
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Assess, Confusions
from fewfed.common.recipe.schema import Task
from fewfed.server.clients.aggregator import total_of
from fewfed.server.clients.checks import IMPOSSIBLE, malformed
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.service import TASK_S
from fewfed.server.run.costs import Readings
from fewfed.strategies.core.exchange import Total

_STARTING_S = 90


def waited(ready: Callable[[], object], limit_s: float) -> bool:
    give_up = time.monotonic() + limit_s
    while not ready():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.3)
    return True


def require_up(folder: FleetFolder) -> None:
    up = waited(lambda: folder.is_held("up"), 5)
    if not (up and waited(lambda: folder.is_held("service"), _STARTING_S)):
        raise InputError(f"The fleet is not up. Start `fewfed fleet up {folder.path}`, and leave it running.")


def assessment(run: Path, task: Task, reserved: float, level: int | None = None) -> Payload:
    """The request to score `run`'s model on labels as `task` reads them."""
    bundle = bundle_of(run)
    return Assess(**bundle.fields, task=task, reserved=reserved, level=level).payload(bundle.arrays)


def ask_devices(
    folder: FleetFolder, request: Payload, levels: Mapping[str, int] | None = None
) -> dict[str, Payload]:
    """Of those that are online. With `levels`, each is asked about the one that it would serve."""
    request = Payload(request.fields | {"levels": dict(levels or {})}, request.arrays)
    folder.tasks.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.tasks) as scratch:
        write_atomically(Path(scratch) / "request", request.to_bytes())
        done = Path(scratch) / "done"
        waited(lambda: done.exists() or not folder.is_held("service"), 2 * TASK_S)
        if not done.exists():
            raise RunError(f"The fleet went down before its devices had answered. See {folder.logs}.")
        replies = sorted(Path(scratch).glob("*.reply"))
        return {path.stem: Payload.from_bytes(path.read_bytes()) for path in replies}


def confusions_in(
    replies: Mapping[str, Payload], task: Task, say: Callable[[str], None]
) -> Total[Confusions]:
    """The sum of the sound replies."""
    layout, sound = Confusions.layout_for(task), {}
    for name, reply in replies.items():
        Readings.taken_from(reply)  # no run is charged for this
        fault = malformed(Confusions, layout, reply)
        if fault or not (task.range or all(each.min() >= 0 for each in reply.arrays.values())):
            say(f"{name} did not score the model: {fault or IMPOSSIBLE!r}")
        else:
            sound[name] = reply
    return total_of(Confusions, layout, sound)
