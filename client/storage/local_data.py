"""A real device's examples, and the task that they are stored for."""

import logging
import os
import sqlite3
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.client.storage.datafile import DataFile, NoRowsError, filed_examples
from fewfed.client.storage.served import Served
from fewfed.client.storage.store import Store
from fewfed.common.data.cells import MissingColumnError, spelling
from fewfed.common.database import shred
from fewfed.common.errors import DamagedError, InputError, RefusalError, listed
from fewfed.common.models.bundle import read_task
from fewfed.common.models.cache import FeatureCache
from fewfed.common.recipe.schema import Task

log = logging.getLogger(__name__)
SETTLE_S = 45.0  # for which a row must be missing from the data file before it counts as deleted
RUN_SETTLE_S = 10.0  # when a run is waiting to know
DEFAULT_DATA = "data.csv"
_logged: dict[Path, str] = {}  # the last fault of each device's data in this process's own log
# What is made from examples.
_DERIVED = ("snapshots/*", "personal/**/*", "reply.safetensors", "released/*", "statistics/*")
_KEPT_NOTES = ("task", "energy")


@dataclass(frozen=True)
class LocalData:
    settings: DeviceSettings
    store: Store
    cache: FeatureCache

    @property
    def task(self) -> Task | None:
        """The last run's; else that of the owner's recipe; else, as after an erasure, the served model's."""
        if (task := self._recorded_task) is None:
            with suppress(InputError):  # a damaged model must not keep its replacement away
                task = read_task(Served(self.settings.folder).current()[0])
        return task and self._permitted(task)

    def _permitted(self, task: Task) -> Task | None:
        """Counts and faults leave without noise. So under a budget no cell's value may decide them, as it
        would if the server named a guessed text as a mark of no label, or set a range for a number.
        """
        if not self.settings.consent.epsilon:
            return task
        return None if task.range or task.kind == "numbers" else task.model_copy(update={"unlabelled": []})

    @property
    def _recorded_task(self) -> Task | None:
        note, own = self.store.note("task"), self.settings.own
        return Task.model_validate_json(note) if note else own.task if own else None

    def require_task(self) -> Task:
        if (task := self.task) is None:
            raise InputError(
                "No run has reached this device, so it does not know its task yet. Put its rows in its data "
                "file, and start a run."
            )
        return task

    def refresh(self) -> None:
        """For the owner, to whom an error may quote the data."""
        self._sync(self.task, SETTLE_S)

    def fault(self) -> str | None:
        """Refreshes, and gives what is wrong with the data file, for the server."""
        try:
            self.refresh()
        except (InputError, OSError, sqlite3.OperationalError) as error:
            return _for_server(error)
        return None

    def adopt(self, task: Task, *, wait: bool = True) -> None:
        """For the server. With `wait`, rows that have just left the data file are gone when it returns."""
        if (permitted := self._permitted(task)) is None:
            raise RefusalError("its owner has set epsilon in owner.toml, which serves only text and images")
        task, known = permitted, self.task
        key = known and mismatch(known, task)
        # No data file could supply fed examples again.
        if key and (self.settings.own or self.store.sizes()[0] != filed_examples(self.store)):
            raise RefusalError(f"its examples were stored with other {key}; give the run the same task")
        settle_s = 0 if key else RUN_SETTLE_S if wait else SETTLE_S  # rows of another shape cannot stay
        try:
            if (left_s := self._sync(task, settle_s)) and wait:
                time.sleep(left_s)
                self._sync(task, settle_s)
        except (InputError, OSError) as error:
            if not isinstance(error, NoRowsError) or (key and filed_examples(self.store)):
                raise RefusalError(_for_server(error)) from None
        if task != self._recorded_task:
            self.store.set_note("task", task.model_dump_json().encode())

    def admit(self, task: Task) -> None:
        """As `adopt`, for a model that is only to be scored: a task that the device has stays."""
        known = self.task or task
        if key := mismatch(known, task):
            raise RefusalError(f"its examples are stored with other {key} than this model reads")
        self.adopt(known)

    def unreadable_by(self, model: Task) -> str | None:
        """Why a model of that task could not predict this device's rows, for the server."""
        known, file = self.task, self._file
        for key in ("kind", "length"):
            if known and (own := known.shape[key]) != model.shape[key]:
                return f"the model's inputs have the {key} {model.shape[key]}, and its rows {own}"
        if known and set(map(spelling, model.columns)) <= set(map(spelling, known.columns)):
            return None
        only_filed = file and filed_examples(self.store) == self.store.sizes()[0] > 0
        if (known and not only_filed) or (file and file.lacks(model.columns)):
            return f"the model reads other columns than its rows have: {listed(model.columns, 4)}"
        return None

    @property
    def _file(self) -> DataFile | None:
        """None for a device that is only fed: it has never had the file that a kit names by default."""
        data = self.settings.data
        if not data or (is_unused(data, self.settings.folder) and not filed_examples(self.store)):
            return None
        return DataFile(data, self.settings.encoding)

    def _sync(self, task: Task | None, settle_s: float) -> float:
        left_s = 0.0
        try:
            if (file := self._file) and task:
                left_s = file.sync(self.store, self.cache, task, settle_s)
            elif file:
                file.stamps()
        except (InputError, OSError, sqlite3.OperationalError) as error:  # the last, on a full disk
            if str(error) != _logged.get(self.store.folder):
                log.warning("%s", error)
            _logged[self.store.folder] = str(error)
            raise
        _logged.pop(self.store.folder, None)
        return left_s


def is_unused(data: Path, folder: Path) -> bool:
    return data == folder / DEFAULT_DATA and not os.path.lexists(data)


def _for_server(error: Exception) -> str:
    if isinstance(error, NoRowsError):
        return "its data file is missing or has no rows, so it keeps those that it had; restore the file"
    if isinstance(error, MissingColumnError):
        return f"its data has no column {error.column!r}; add it, or change the recipe"
    return "its data cannot be read for this task; its log says why"


def mismatch(first: Task, second: Task) -> str | None:
    """What would keep examples that were stored for one task from serving the other."""
    words = {"columns": "columns", "kind": "kinds of input", "length": "lengths", "answers": "kinds of label"}
    return next((words[key] for key, value in first.shape.items() if value != second.shape[key]), None)


def erase(folder: Path) -> None:
    """It works on a damaged store too. The store goes last, so that an interrupted erasure shows."""
    kept = {}
    with suppress(DamagedError), closing(Store(folder)) as store:
        kept = {name: note for name in _KEPT_NOTES if (note := store.note(name))}
    FeatureCache(folder / "cache", 0).erase()
    for path in [path for pattern in _DERIVED for path in folder.glob(pattern)]:
        if path.is_file():
            shred(path)
    for log in folder.glob("logs/worker.*"):  # it may quote a row, and the worker holds it open
        log.write_bytes(b"")
    with closing(Store(folder, afresh=True)) as store:
        for name, note in kept.items():
            store.set_note(name, note)
