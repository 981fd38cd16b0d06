"""A fleet's record of its runs, and how far the one in progress has got."""

import json
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fewfed.common.errors import DamagedError, InputError, RunError
from fewfed.common.models.bundle import bundle_id, bundle_of
from fewfed.server.fleet.folder import FleetFolder, RunEntry, Runs
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job
from fewfed.server.run.waiting import Waiting

_MOST_RUNS = 100
_MOST_ROUNDS = 8
_SUMMARISED = ("rounds", "accuracy", "estimated_accuracy", "masked", "epsilon", "devices_contributed")


@dataclass(frozen=True)
class RoundStatus:
    round: int
    stage: str
    stage_round: int
    most_rounds: int  # of the stage
    contributed: int
    wall_s: float
    loss: float | None
    slowest: str | None
    excluded: dict[str, str]  # why each of those devices did not count


@dataclass(frozen=True)
class Progress:
    run: str
    began_at: float
    round: int | None  # that is under way; None once only publishing is left
    awaited: list[str]  # the devices that hold it up
    awaited_since: float | None
    rounds: list[RoundStatus]  # the latest that have ended


@contextmanager
def recorded(fleet: FleetFolder, folder: RunFolder, job: Job) -> Iterator[None]:
    """Around a run and its publishing. A resumed run keeps its one entry."""
    entry = RunEntry(
        id=job.token or folder.path.name, path=folder.path, method=job.recipe.method, began_at=time.time()
    )
    _save(fleet, entry)
    try:
        yield
        summary = folder.read_summary()
        outcome = {key: summary.get(key) for key in _SUMMARISED}
        outcome |= {key: summary["publication"].get(key) for key in ("published", "reason")}
        outcome |= {"state": "finished", "model": bundle_id(bundle_of(folder.path)), **_labels(fleet)}
    except BaseException as error:
        outcome = {"state": "interrupted"}
        if isinstance(error, Exception):
            expected = isinstance(error, RunError | InputError | OSError)
            outcome = {"state": "failed", "reason": str(error) if expected else repr(error)}
        raise
    finally:
        with suppress(OSError):  # which must not hide why the run ended
            _save(fleet, entry.model_copy(update=outcome | {"ended_at": time.time()}))


def _labels(fleet: FleetFolder) -> dict[str, Any]:
    with suppress(DamagedError):
        said = fleet.said().items()
        gold = {name: each.gold for name, each in said}
        return {"gold": gold, "corrections": {name: each.correction for name, each in said}}
    return {}


def _save(fleet: FleetFolder, entry: RunEntry) -> None:
    """Only the holder of the fleet's `run` lock writes. A damaged record is begun again."""
    earlier = []
    with suppress(DamagedError):
        earlier = [each for each in fleet.runs() if each.id != entry.id]
    fleet.save(Runs(runs=[*earlier, entry][-_MOST_RUNS:]))


def runs_of(fleet: FleetFolder) -> list[RunEntry]:
    """Oldest first. One whose launcher was killed could not say so itself."""
    held, runs = fleet.is_held("run"), fleet.runs()
    for each in runs[:-1] if held else runs:
        each.state = "interrupted" if each.state == "running" else each.state
    return runs


def progress_of(entry: RunEntry, scoring: list[str]) -> Progress:
    """`scoring` are the devices that the fleet's service is waiting for."""
    folder, rounds = RunFolder(entry.path), []
    with suppress(OSError):
        stamp = folder.rounds.stat()
        rounds = _latest_rounds(folder.rounds, stamp.st_size, stamp.st_mtime_ns)
    if folder.summary.exists():
        return Progress(entry.path.name, entry.began_at, None, scoring, None, rounds)
    waiting, under_way = Waiting.read(folder.waiting), rounds[-1].round + 1 if rounds else 1
    since = waiting.since if waiting.names else None
    return Progress(entry.path.name, entry.began_at, under_way, waiting.names, since, rounds)


@lru_cache(1)
def _latest_rounds(path: Path, *_stamp: int) -> list[RoundStatus]:
    """A line grows with the fleet, so the file is read only when it has changed."""
    rounds = []
    with path.open("rb") as file:
        for line in deque(file, _MOST_ROUNDS):
            with suppress(ValueError):  # the last may be unfinished
                rounds.append(_round(json.loads(line)))
    return rounds


def _round(line: dict[str, Any]) -> RoundStatus:
    devices = line["devices"]
    times = {each["name"]: sum(cost.get("time_s", 0) for cost in each["phases"].values()) for each in devices}
    return RoundStatus(
        **{key: line[key] for key in ("round", "stage", "stage_round", "most_rounds", "wall_s", "loss")},
        contributed=sum(each["contributed"] for each in devices),
        slowest=max(times, key=times.__getitem__) if any(times.values()) else None,
        excluded={each["name"]: each["excluded"] for each in devices if each["excluded"]},
    )
