"""`fewfed device label`: a device's rows for the page. Its worker reads, encodes and stores them."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from filelock import FileLock

from fewfed.common.errors import InputError, listed
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.worker_socket import calling
from fewfed.common.recipe.schema import Task
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.labelling.labels import Labels, Mark
from fewfed.deploy.labelling.rows import Row, Step

_PATIENCE_S = 600  # a model may have to be fetched


@contextmanager
def device_rows(folder: DeviceFolder) -> Iterator["DeviceRows"]:
    name = folder.read_settings().name
    with calling(folder.socket, "Label", _PATIENCE_S) as call:
        rows = DeviceRows(folder, name, call)
        try:
            yield rows
        finally:
            with suppress(InputError):
                rows.close()


class DeviceRows:
    def __init__(self, folder: DeviceFolder, name: str, call: Callable[[bytes], bytes]) -> None:
        self.name, self.lock, self.notes = name, FileLock(folder.path / ".labelling.lock"), list[str]()
        self._folder, self._call, self._seal = folder, call, dict[str, str]()
        opened = self._ask("open")
        self._seal, self.task = {"seal": opened.fields["seal"]}, Task.model_validate(opened.fields["task"])
        self.keys = set(opened.arrays["ids"].tolist())
        if not self.keys:
            raise InputError(f"{name} has no rows. Put some in its data file, or feed it.")
        self._last, self._fleets_classes = Labels(), self.task.classes

    def _ask(self, method: str, **arguments: Any) -> Payload:
        try:
            request = json.dumps({"method": method, **self._seal, **arguments})
            return Payload.from_bytes(self._call(request.encode()))
        except ConnectionError as error:
            raise InputError(
                f"Cannot reach {self.name}: {error}. Start it with `fewfed device up`, "
                f"or see {self._folder.logs}."
            ) from None

    def close(self) -> None:
        """The worker lets go of the page's model."""
        self._ask("close")

    def read(self) -> Labels:
        """The store has the labels, which a feed may change too. The page's record adds how they came."""
        found = self._ask("read").fields
        given, page = {key: label for key, label in found["labels"] if key in self.keys}, found["page"]
        own = {
            key: Mark(given.get(key), origin, confirmed)
            for key, origin, confirmed, skipped in page.get("marks", [])
            if key in given or (skipped and key in self.keys)
        }
        marks = {key: Mark(label) for key, label in given.items() if key not in own} | own
        self._fleets_classes = found["classes"]
        self._last = Labels.of([*self._fleets_classes, *page.get("classes", [])], marks)
        return self._last

    def write(self, labels: Labels) -> None:
        if lost := [name for name in self._fleets_classes if name not in labels.classes]:
            raise InputError(
                f"{lost[0]!r} is a class of the whole fleet. Rename it in the recipe, under [task.renamed]."
            )
        before, after = self._last.given, labels.given
        changes = [(key, after.get(key)) for key in before | after if before.get(key) != after.get(key)]
        marks = [
            (key, mark.origin, mark.confirmed, not mark.label)
            for key, mark in labels.marks.items()
            if mark != Mark(mark.label)
        ]
        self._ask("write", labels=changes, page={"classes": self._own_classes(labels), "marks": marks})

    def _own_classes(self, labels: Labels) -> list[str]:
        return [name for name in labels.classes if name not in self._fleets_classes]

    def get(self, keys: Sequence[int]) -> dict[int, Row]:
        rows = self._ask("get", ids=[key for key in keys if key in self.keys]).fields["rows"]
        return {key: Row(tuple(inputs), about) for key, inputs, about in rows}

    def search(self, words: Sequence[str], most: int) -> list[int]:
        return self._ask("search", words=words, most=most).fields["ids"]

    def embed(self, keys: Sequence[int]) -> dict[int, np.ndarray]:
        reply = self._ask("embed", ids=keys)
        return dict(zip(reply.fields["ids"], reply.arrays["features"], strict=True))

    def embed_names(self, phrases: Sequence[str]) -> np.ndarray:
        return self._ask("names", phrases=phrases).arrays["features"]

    def finish(self, labels: Labels, program: str) -> list[Step]:
        """The device does not know the server's paths."""
        new = [name for name in self._own_classes(labels) if labels.counts[name]]
        adding = f" First add {listed(new)} to the recipe's [task.labels]." if new else ""
        text = f"The labels stay on {self.name}, and its next run trains on them.{adding}"
        command = "fewfed run RECIPE --fleet FLEET --out RUN"
        return [Step(f"{text} On the server, with its own paths:", command)]
