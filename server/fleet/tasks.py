"""Ask a fleet's devices to score a model on their own gold labels, through its service."""

import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from fewfed.common.errors import InputError, RunError
from fewfed.common.files import write_atomically
from fewfed.common.models.bundle import bundle_of
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Assess, Confusions
from fewfed.common.recipe.schema import Task
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.service import TASK_S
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
    folder: FleetFolder,
    request: Payload,
    levels: Mapping[str, int] | None = None,
    names: Collection[str] | None = None,
) -> Payload:
    """The total of those that are online, or of those among `names`.

    With `levels`, each is asked about the one that it would serve.
    """
    whom = {"levels": dict(levels or {}), "names": None if names is None else list(names)}
    folder.pods()  # if that file is damaged, say so here
    folder.tasks.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.tasks) as scratch:
        write_atomically(Path(scratch) / "request", Payload(request.fields | whom, request.arrays).to_bytes())
        total = Path(scratch) / "total"
        waited(lambda: total.exists() or not folder.is_held("service"), 2 * TASK_S)
        if not total.exists():
            raise RunError(f"The fleet went down before its devices had answered. See {folder.logs}.")
        return Payload.from_bytes(total.read_bytes())


def confusions_in(total: Payload, task: Task, say: Callable[[str], None]) -> Total[Confusions]:
    for name, fault in total.fields["faults"].items():
        say(f"{name} did not score the model: {fault!r}")
    senders = {name: Envelope(**said) for name, said in total.fields["senders"].items()}
    return Total(senders, Confusions.from_arrays(total.arrays, Confusions.layout_for(task)))
