"""What the labelling page asks of a device's worker: its rows, their features, and to store labels."""

import json
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from fewfed.client.device import Device
from fewfed.client.storage.datafile import NoRowsError, picture_file
from fewfed.client.storage.served import Served
from fewfed.client.storage.store import Store
from fewfed.common.backends.onnx.prepared import form_of
from fewfed.common.data.examples import END, START, Inputs, class_finder, is_unlabelled, tag_of
from fewfed.common.errors import InputError
from fewfed.common.models.bundle import read_task
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.embedder import SCALING_ROWS, Embedder
from fewfed.common.models.encoder import Encoder
from fewfed.common.models.saved import build_encoder, load_model, sentence_encoder
from fewfed.common.models.source import find_model, locate
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import build_recipe, settled
from fewfed.common.recipe.schema import CLOSED_FORM, Task, Tune

_METHODS = "open", "close", "read", "write", "get", "search", "embed", "names"
_ROWS_A_TURN = 4  # of a pretrained model, so that a label never waits long to be stored
# Notes in the store, which erasing it takes away.
_SEAL, _PAGE = "labelling seal", "labelling"


class LabellingApi:
    """A request names one of the public methods, and gives its arguments."""

    def __init__(self, device: Device) -> None:
        self._device, self._settings = device, device.settings
        self._encoders: dict[str, Encoder] = {}  # at most one, by the seal

    def answer(self, request: bytes) -> bytes:
        arguments = json.loads(request)
        methods = {name: getattr(self, name) for name in _METHODS}
        return methods[arguments.pop("method")](**arguments).to_bytes()

    def open(self) -> Payload:
        """The seal holds until the rows are erased or read differently, when their ids may go to others."""
        if self._settings.live:
            raise InputError("A stream keeps too few rows to choose from. Label rows as you feed them.")
        with self._device.turns.taken(), self._device.local_data() as local_data:
            store, task = local_data.store, local_data.require_task()
            if task.range:
                raise InputError("This device's labels are numbers, and the page gives classes. Feed them.")
            with closing(self._cache()) as cache, suppress(NoRowsError):  # the stored rows serve
                replace(local_data, cache=cache).refresh()
            if not store.note(_SEAL):
                store.set_note(_SEAL, secrets.token_hex(8).encode())
            ids = np.union1d(store.pool(), np.array(list(store.gold()), np.int64))
            return Payload({"seal": _seal(store, task), "task": task.model_dump()}, {"ids": ids})

    def close(self, seal: str) -> Payload:
        self._encoders.pop(seal, None)
        return Payload()

    def read(self, seal: str) -> Payload:
        with self._opened(seal) as (store, task):
            class_of, unlabelled = class_finder(task), is_unlabelled(task)
            gold = ((at, each) for at, each in store.gold().items() if not unlabelled(each))
            labels = [(at, class_of(each) or each) for at, each in gold]
            page = json.loads(store.note(_PAGE) or "{}")
            return Payload({"classes": task.classes, "labels": labels, "page": page})

    def write(self, seal: str, labels: list[tuple[int, str | None]], page: dict[str, Any]) -> Payload:
        """All or nothing. `page` is the page's own record."""
        with self._opened(seal) as (store, task), store.database as database:
            for example_id, label in labels:
                _answer(store, task, example_id, label)
            database.execute("REPLACE INTO notes VALUES (?, ?)", [_PAGE, json.dumps(page).encode()])
        return Payload()

    def get(self, seal: str, ids: list[int]) -> Payload:
        with self._opened(seal) as (store, task):
            rows = [(at, inputs, _about(store, task, at)) for at, inputs in _stored(store, task, ids).items()]
            return Payload({"rows": rows})

    def search(self, seal: str, words: list[str], most: int) -> Payload:
        with self._opened(seal) as (store, task):
            query = "SELECT id, cells, path FROM examples LEFT JOIN filed USING (id) ORDER BY id"
            with closing(store.database.execute(query)) as rows:
                texts = ((at, _searched(task, json.loads(cells), path)) for at, cells, path in rows)
                found = (at for at, text in texts if all(word in text for word in words))
                return Payload({"ids": list(islice(found, most))})

    def embed(self, seal: str, ids: list[int]) -> Payload:
        quick = seal in self._encoders and not self._encoders[seal].source.pretrained
        found, step = dict[int, np.ndarray](), max(1, len(ids)) if quick else _ROWS_A_TURN
        for first in range(0, len(ids), step):
            with self._opened(seal) as (store, task), closing(self._cache()) as cache:
                rows = _stored(store, task, ids[first : first + step])
                features = Embedder(self._encoder(seal, store, task), cache).rows(list(rows.values()))
            found |= dict(zip(rows, features, strict=True))
        return Payload({"ids": list(found)}, {"features": np.array(list(found.values()), np.float32)})

    def names(self, seal: str, phrases: list[str]) -> Payload:
        with self._opened(seal) as (store, task):
            features = Embedder(self._encoder(seal, store, task)).names_if_used(phrases)
        return Payload({}, {"features": features})

    @contextmanager
    def _opened(self, seal: str) -> Iterator[tuple[Store, Task]]:
        with self._device.turns.taken(), self._device.local_data() as local_data:
            if not (task := local_data.task) or seal != _seal(local_data.store, task):
                raise InputError(
                    "The device's rows have been erased, or a run reads other columns of them. "
                    "Start `fewfed device label` again."
                )
            yield local_data.store, task

    def _cache(self) -> FeatureCache:
        """A connection of this thread's own, since a run may have given way with the device's open."""
        return FeatureCache(self._settings.folder / "cache", self._settings.cache_limit_bytes)

    def _encoder(self, seal: str, store: Store, task: Task) -> Encoder:
        """Its own, since training may hold the other."""
        if not (encoder := self._encoders.get(seal)):
            self._encoders = {}  # to make room first
            encoder = self._built(store, task)
            encoder.use_threads(self._settings.thread_count)
            self._encoders = {seal: encoder}
        return encoder

    def _built(self, store: Store, task: Task) -> Encoder:
        """The served model, whose features are mostly in the cache; before there is one, an approved one."""
        settings, served = self._settings, Served(self._settings.folder)
        if task.kind == "numbers":
            encoder = build_encoder(find_model(CLOSED_FORM[(task.length or 1) >= 8]), task, Tune(rule="head"))
            Embedder(encoder).scale_to(store.texts(store.sample(SCALING_ROWS), task.columns))
            return encoder
        if served.id and read_task(served.current()[0]).shape == task.shape:
            return load_model(*served.current())[0]
        if settings.model:
            return sentence_encoder(settings.model.members[0], task)
        usual = settled(build_recipe({}), kind=task.kind or "text").models[0]
        source = locate(name := usual if usual in settings.approved else settings.approved[0])
        if source.graph and form_of(source.backend)["masked"]:
            return build_encoder(source, task, Tune(rule="head"))
        return sentence_encoder(source if source.graph else find_model(name), task)


def _seal(store: Store, task: Task) -> str:
    return f"{(store.note(_SEAL) or b'').decode()} {task.shape}"


def _stored(store: Store, task: Task, ids: list[int]) -> dict[int, Inputs]:
    """But for those that have been deleted."""
    found = {}
    for example_id in ids:
        with suppress(KeyError):
            found[example_id] = store.inputs(example_id, task.columns)
    return found


def _about(store: Store, task: Task, example_id: int) -> dict[str, str]:
    if task.window:
        return dict(zip((START, END), store.span(example_id), strict=True))
    path = picture_file(store, example_id)
    return {"file": path} if path else {}


def _searched(task: Task, cells: dict[str, str], path: str | None) -> str:
    if task.kind == "image":
        return (path or "").casefold()
    series = (task.length or 1) > 1
    return " ".join(cell for cell in cells.values() if not (series and cell.startswith("["))).casefold()


def _answer(store: Store, task: Task, example_id: int, label: str | None) -> None:
    """As the next reading of the data file will have it: there a row's twins take its answer too."""
    if not (inputs := _stored(store, task, [example_id]).get(example_id)):
        raise InputError("That row is no longer on the device.")
    database, tag = store.database, tag_of(inputs)
    had = store.value("SELECT label FROM examples WHERE id = ?", example_id)
    answer = store.value("SELECT label FROM answers WHERE tag = ?", tag)
    if had not in (None, answer) and store.value("SELECT 1 FROM filed WHERE id = ?", example_id):
        raise InputError(
            f"The label {had!r} is in the device's data file, which would undo this. Change it there."
        )
    twins = "label IS ? AND id IN (SELECT id FROM filed WHERE tag = ?)"
    database.execute(
        f"UPDATE examples SET label = ? WHERE id = ? OR ({twins})", [label, example_id, answer, tag]
    )
    database.execute("DELETE FROM answers WHERE tag = ?", [tag])
    if label is not None:
        database.execute("INSERT INTO answers VALUES (?, ?)", [tag, label])
    store.outdate_snapshots()
