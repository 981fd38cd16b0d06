"""The layout of a fleet's folder, and its records."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fewfed.common.errors import DamagedError, InputError
from fewfed.common.files import FORMAT, Subpath, check_format, write_atomically
from fewfed.common.models.bundle import DESCRIPTION, TENSORS, bundle_id, bundle_of
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.payload import Payload
from fewfed.common.stats.drift import Alert, Monitor
from fewfed.common.stats.serving import Figures, Source


class Record(BaseModel):
    format: int = FORMAT


class Settings(Record):
    address: str  # that devices dial
    listen: str
    control_port: int


class Enrolled(Record):
    name: str
    board: str
    public_key: str
    data: str | None = None
    encoding: str = "utf-8"
    models: list[str] = []
    light: bool = False  # whether its kit has no torch
    node: int | None = None  # once the SuperLink has registered it
    revoked: bool = False
    former_nodes: list[int] = []  # of keys that were revoked


class Publication(BaseModel):
    id: str
    run: str
    at: float
    skill: float | None = None  # its kappa on all gold labels then: 1 is perfect, and 0 is chance
    levels: dict[str, int] = {}  # of devices in that run
    masked: bool = False  # whether its run was
    private: bool = False  # whether its run had privacy.epsilon
    reason: str | None = None  # why it was published, which can follow "since"
    accuracy: float | None = None  # on its run's test rows
    estimated_accuracy: float | None = None


class History(Record):
    publications: list[Publication] = []


class Report(BaseModel):
    seen_at: float = 0
    asked_at: float = 0
    online: bool = False
    said: Description | None = None
    fault: str | None = None  # why it did not take the published model
    refused: str | None = None  # that model's id
    silent_since: float | None = None  # if it is online, and does not answer


class Reports(Record):
    devices: dict[str, Report] = {}
    offered_at: float = 0  # when the model that their refusals are of was published
    at: float = 0  # when the service last saved this
    awaited: list[str] = []  # the devices that are at work on its task


class RunFacts(BaseModel):
    """What the fleet both records and shows of a run."""

    id: str
    method: str
    began_at: float  # or was last resumed
    ended_at: float | None = None
    state: Literal["running", "finished", "failed", "interrupted"] = "running"
    reason: str | None = None  # why it failed, or why its model was or was not published
    # Of one that has finished.
    published: bool | None = None
    rounds: int | None = None
    devices_contributed: int | None = None
    accuracy: float | None = None
    estimated_accuracy: float | None = None
    masked: bool | None = None
    epsilon: float | None = None


class RunEntry(RunFacts):
    path: Path
    model: str | None = None  # its id
    gold: dict[str, int] = {}  # how many labels each device had
    corrections: dict[str, str | None] = {}  # and its token of the last that was corrected


class Runs(Record):
    runs: list[RunEntry] = []


class Pods(Record):
    pods: list[dict[str, str]] = []  # each member's public key, by name


class Period(Figures):
    """One total of serving statistics."""

    day: int  # its last, counted from 1970 in UTC
    model: str
    source: Source
    devices: int
    masked: bool
    shift: float | None = None  # of the mean features from what is usual, in standard deviations
    alert: bool = False  # whether drift stood once it was counted


class Statistics(Record):
    periods: list[Period] = []
    asked_at: float = 0
    # Of the model that was in force then.
    model: str | None = None
    monitors: dict[Source, Monitor] = {}
    blind_spots: list[str] = []  # sentences on what is not being watched, and why

    @property
    def alerts(self) -> list[Alert]:
        return [monitor.alert for monitor in self.monitors.values() if monitor.alert]


Kind = TypeVar("Kind", bound=Record)
_OR: dict[type[Record], str] = {
    Settings: ", or write its address, listen and control_port again",
    Enrolled: ", or delete it, add the device again and install its new kit",
    History: ", or delete it and publish again",
    Reports: ", or delete it: the fleet writes it afresh",
    Runs: ", or delete it: the list of runs starts afresh",
    Pods: ", or delete it: the next run deals new pods",
    Statistics: ", or delete it: the history of use and drift starts afresh",
}


@dataclass(frozen=True)
class FleetFolder:
    path: Path

    authority = Subpath("ca.crt")
    certificate = Subpath("server.crt")
    database = Subpath("state.db")
    logs = Subpath("logs")
    token = Subpath("dashboard.token")
    tasks = Subpath("tasks")  # a request here goes to every device, and their replies appear beside it

    @classmethod
    def existing(cls, path: Path) -> "FleetFolder":
        if not os.access(path / "fleet.json", os.R_OK):
            raise InputError(
                f"{path} is not a fleet's folder, or not yours. Make one with `fewfed fleet init`."
            )
        return cls(path.resolve())

    @property
    def settings(self) -> Settings:
        return _read(Settings, self.path / "fleet.json")

    def model(self, model_id: str) -> Path:
        """Reads like a run's folder."""
        return self.path / "models" / model_id

    def bundle(self, model_id: str) -> Payload:
        """Its id is its digest."""
        with suppress(InputError):
            if bundle_id(bundle := bundle_of(self.model(model_id))) == model_id:
                return bundle
        raise DamagedError(
            f"{self.model(model_id)} is damaged, in {DESCRIPTION} or {TENSORS}. "
            "Publish its run again with `fewfed fleet publish`."
        )

    def lock(self, role: str) -> FileLock:
        """Held by whoever is `up`, is the `service`, has a `run` going, or changes the `records`."""
        return FileLock(self.path / f".{role}.lock")

    def is_held(self, role: str) -> bool:
        try:
            with self.lock(role).acquire(timeout=0.2):
                return False
        except Timeout:
            return True

    def enrolled(self) -> dict[str, Enrolled]:
        records = (_read(Enrolled, path) for path in sorted(self.path.glob("devices/*.json")))
        return {record.name: record for record in records}

    def roster(self) -> dict[int, str]:
        return {each.node: name for name, each in self.enrolled().items() if each.node and not each.revoked}

    def history(self) -> History:
        return _read(History, self.path / "published.json")

    def published(self) -> Publication | None:
        return next(reversed(self.history().publications), None)

    def reports(self) -> Reports:
        return _read(Reports, self.path / "status.json")

    def said(self) -> dict[str, Description]:
        """What each enrolled device last said of itself."""
        names, reports = set(self.roster().values()), self.reports().devices.items()
        return {name: each.said for name, each in reports if name in names and each.said}

    def runs(self) -> list[RunEntry]:
        return _read(Runs, self.path / "runs.json").runs

    def pods(self) -> list[dict[str, str]]:
        return _read(Pods, self.path / "pods.json").pods

    def statistics(self) -> Statistics:
        return _read(Statistics, self.path / "statistics.json")

    def statistics_in_force(self) -> Statistics:
        """Every model's periods, but only the published one's drift and blind spots."""
        kept, published = self.statistics(), self.published()
        return kept if published and published.id == kept.model else Statistics(periods=kept.periods)

    def save(self, record: Record) -> None:
        names = {Settings: "fleet", History: "published", Reports: "status", Pods: "pods"}
        names |= {Statistics: "statistics", Runs: "runs"}
        name = f"devices/{record.name}" if isinstance(record, Enrolled) else names[type(record)]
        write_atomically(self.path / f"{name}.json", record.model_dump_json(indent=2).encode() + b"\n")


def _read(kind: type[Kind], path: Path) -> Kind:
    try:
        content = path.read_bytes() if path.exists() else b"{}"
        check_format(Record.model_validate_json(content).format, path)
        return kind.model_validate_json(content)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Restore it, or act as the fleet's owner."
        ) from None
    except ValidationError:
        raise DamagedError(f"{path} is damaged. Restore it from a backup{_OR[kind]}.") from None
