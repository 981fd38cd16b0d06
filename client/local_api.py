"""What apps on the board can ask of their device: to take examples, to predict, and to erase them."""

import json
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path

from fewfed.client.device import Device
from fewfed.client.lock import FairLock
from fewfed.client.meters.health import Health, reason_to_rest
from fewfed.client.statistics.recorder import Recorder
from fewfed.client.statistics.review import review, take_arrivals
from fewfed.client.storage.intake import arrivals_in, keep_waiting, query_in, take_answers, waiting_readings
from fewfed.client.storage.local_data import erase
from fewfed.client.storage.served import Served
from fewfed.common.data.examples import END, START, class_finder
from fewfed.common.errors import InputError, RunError
from fewfed.common.models.bundle import read_members
from fewfed.common.models.model import TrainedModel, answer_of

log = logging.getLogger(__name__)
_REVIEW_EVERY_S = 3600


class LocalApi:
    """Requests take turns at the device, which training gives between its steps."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._loaded: dict[tuple[Path, int | None], tuple[TrainedModel, Recorder]] = {}
        self._review_at = 0.0
        self._predicting, self._warn = FairLock(), lru_cache(1)(log.warning)  # not twice in a row

    def feed(self, request: bytes) -> bytes:
        """Returns once every row has been judged, which is what slows a producer down."""
        device = self._device
        if not device.settings.real:
            raise InputError("This device is emulated. Feed one that `fewfed device up` started.")
        with device.turns.taken(), device.local_data() as local_data:
            task, store = local_data.require_task(), local_data.store
            arrivals, live = arrivals_in(request, task, waiting_readings(store, task)), device.live(store)
            answered = take_answers(store, task, {} if live else arrivals.answers)
            keep_waiting(store, task, arrivals.waiting)
            if not live:
                store.add(task.columns, arrivals.examples)
            elif arrivals.examples:
                encoder = device.encoder(live.setup)
                with device.meter.phase("keep"):
                    live.admit(encoder, arrivals.examples)
            store.database.commit()
            class_of = class_finder(task)
            labels = {*arrivals.answers.values(), *(each.label for each in arrivals.examples)}
            notes = {
                "answered": answered,
                "unmatched": len(arrivals.answers) - answered,
                "waiting": len(arrivals.waiting),
                "skipped": arrivals.skipped,
                "unknown_labels": sorted(label for label in labels if label and class_of(label) is None),
            }
            reply = {"judged": arrivals.rows, "stored": store.sizes()[0]}
            return json.dumps(reply | {key: value for key, value in notes.items() if value}).encode()

    def predict(self, request: bytes) -> bytes:
        settings = self._device.settings
        served, recording = Served(settings.folder).current(), settings.consent.statistics
        with self._turn(served[0]):
            model, recorder = self._served_model(served, keep=True)
            rows, top = query_in(request, model.task)
            found = model.predictions(rows, keep_features=recording)
            if recording:
                recorder.record("classified", [each for _, each in found if each])
        keys = [START, END, *model.task.window.by] if model.task.window else []
        reply = [
            {key: row[key] for key in keys if key in row} | answer_of(each, model.task, top)
            for row, each in found
        ]
        return json.dumps(reply).encode()

    def tidy(self) -> None:
        """Take in the data file's changes, so that a deleted row does not wait for a run; review new rows."""
        device = self._device
        try:
            if device.settings.data:
                with device.answering, device.turns.taken(), device.local_data() as data, closing(data.cache):
                    data.fault()
            if device.settings.consent.statistics and time.monotonic() >= self._review_at:
                self._review()
        except (InputError, RunError, OSError, sqlite3.Error) as error:
            self._warn("%s", str(error))

    def _review(self) -> None:
        """Between the server's requests, and never at the cost of the owner's limits."""
        device, settings = self._device, self._device.settings
        if not (settings.real and Served(settings.folder).id) or device.answering.locked():
            return
        served = Served(settings.folder).current()
        with device.local_data() as data:
            if reason_to_rest(Health.of(settings.system), settings.limits, data.store):
                return
            arrivals = take_arrivals(self._device.tally, served[0].name, data.store)
            if arrivals.rows or arrivals.labels:
                self._review_at = time.monotonic() + _REVIEW_EVERY_S
                with self._turn(served[0]):  # a device that is only fed need not hold two models
                    model, recorder = self._served_model(served, keep=False)
                review(arrivals, data.store, model, recorder, partial(self._turn, served[0]))

    def _served_model(self, served: tuple[Path, int | None], *, keep: bool) -> tuple[TrainedModel, Recorder]:
        """One of its own, since training may hold the other."""
        if not (loaded := self._loaded.get(served)):
            self._loaded = {}  # to make room first
            model = TrainedModel(*served, self._device.settings.thread_count)
            loaded = model, Recorder(self._device.tally, *served)
            self._loaded = {served: loaded} if keep else {}
        return loaded

    @contextmanager
    def _turn(self, model: Path) -> Iterator[None]:
        on_torch = any(each.backend == "torch" for each in read_members(model))  # which training shares
        with self._predicting.taken(), self._device.turns.taken() if on_torch else nullcontext():
            yield

    def erase(self, _: bytes) -> bytes:
        """Between two of the server's requests."""
        with self._device.answering, self._predicting.taken(), self._device.turns.taken():
            self._device.tally.let_go()
            erase(self._device.settings.folder)
        return b""
