"""A real device's examples, and the task that they are stored for."""

import logging
from dataclasses import dataclass

from fewfed.client.held.datafile import DataFile, fed_examples
from fewfed.client.held.store import Store
from fewfed.client.settings import DeviceSettings
from fewfed.common.data.cells import MissingColumnError
from fewfed.common.errors import InputError
from fewfed.common.models.cache import Cache
from fewfed.common.recipe.schema import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Holdings:
    settings: DeviceSettings
    store: Store
    cache: Cache

    @property
    def task(self) -> Task | None:
        """The last run's, or else that of the owner's recipe."""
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
        if task := self.task:
            self._sync(task)

    def adopt(self, task: Task) -> None:
        """For the server, to which an error quotes nothing."""
        known = self.task
        if known and (key := mismatch(known, task)) and (self.settings.own or fed_examples(self.store)):
            raise InputError(f"its examples were stored with other {key}; give the run the same task")
        try:
            self._sync(task)
        except MissingColumnError as error:
            raise InputError(
                f"its data has no column {error.column!r}; add it, or change the recipe"
            ) from None
        except (InputError, OSError) as error:
            log.warning("%s", error)
            raise InputError("its data cannot be read for this task; its log says why") from None
        if task != known:
            self.store.set_note("task", task.model_dump_json().encode())

    def admit(self, task: Task) -> None:
        """As `adopt`, for a model that is only to be scored: a task that the device has stays."""
        known = self.task or task
        if key := mismatch(known, task):
            raise InputError(f"its examples are stored with other {key} than this model reads")
        self.adopt(known)

    def _sync(self, task: Task) -> None:
        if self.settings.data:
            DataFile(self.settings.data, self.settings.encoding).sync(self.store, self.cache, task)


def mismatch(first: Task, second: Task) -> str | None:
    """What would keep examples that were stored for one task from serving the other."""
    words = {"columns": "columns", "kind": "kinds of input", "length": "lengths", "answers": "kinds of label"}
    return next((words[key] for key, value in first.shape.items() if value != second.shape[key]), None)
