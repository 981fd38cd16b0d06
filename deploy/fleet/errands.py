"""Ask a fleet's devices to score a model on their own gold labels, through its steward."""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from fewfed.common.errors import InputError, RunError
from fewfed.common.files import write_atomically
from fewfed.common.messages import Arrays, Packet
from fewfed.common.models.bundle import bundle_of
from fewfed.common.recipe.schema import Task
from fewfed.common.tally import tally_of
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.steward import ERRAND_S

SIDES = ("fitted", "reserved")
_STARTING_S = 90


def waited(ready: Callable[[], object], limit_s: float) -> bool:
    give_up = time.monotonic() + limit_s
    while not ready():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.3)
    return True


def require_up(folder: FleetFolder) -> None:
    if not (
        waited(lambda: folder.is_held("up"), 5) and waited(lambda: folder.is_held("steward"), _STARTING_S)
    ):
        raise InputError(f"The fleet is not up. Start `fewfed fleet up {folder.path}`, and leave it running.")


def assessment(run: Path, task: Task, reserved: float, level: int | None = None) -> Packet:
    """The request to score `run`'s model on labels as `task` reads them."""
    bundle = bundle_of(run)
    return Packet(
        bundle.fields | {"verb": "assess", "task": task.model_dump(), "reserved": reserved, "level": level},
        bundle.arrays,
    )


def ask_devices(
    folder: FleetFolder, request: Packet, levels: Mapping[str, int] | None = None
) -> dict[str, Packet]:
    """Of those that are online. With `levels`, each is asked about the one that it would serve."""
    request = Packet(request.fields | {"levels": dict(levels or {})}, request.arrays)
    folder.errands.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.errands) as scratch:
        write_atomically(Path(scratch) / "request", request.to_bytes())
        done = Path(scratch) / "done"
        waited(lambda: done.exists() or not folder.is_held("steward"), 2 * ERRAND_S)
        if not done.exists():
            raise RunError(f"The fleet went down before its devices had answered. See {folder.logs}.")
        return {
            path.stem: Packet.from_bytes(path.read_bytes()) for path in sorted(Path(scratch).glob("*.reply"))
        }


def tallies_in(replies: dict[str, Packet], task: Task, say: Callable[[str], None]) -> dict[str, Arrays]:
    """By holder, of the sound replies."""
    shape, sound = tally_of(task, [], []).shape, {}
    for name, reply in replies.items():
        tallies = {side: reply.arrays.get(side, np.empty(0)) for side in SIDES}
        if reply.finite and all(
            each.shape == shape and (task.range or each.min() >= 0) for each in tallies.values()
        ):
            sound[name] = tallies
        else:
            say(f"{name} did not score the model: {reply.fields.get('error', 'its reply was unreadable')!r}")
    return sound
