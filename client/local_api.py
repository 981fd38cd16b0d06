"""What apps on the board can ask of their device: to take examples, to predict, and to erase them."""

import json
import logging
import sqlite3
import threading
from contextlib import closing, nullcontext
from pathlib import Path

from fewfed.client.device import Device
from fewfed.client.storage.intake import arrivals_in, keep_waiting, rows_in, take_answers, waiting_readings
from fewfed.client.storage.local_data import erase
from fewfed.client.storage.served import Served
from fewfed.common.data.examples import END, START, class_finder
from fewfed.common.errors import InputError
from fewfed.common.models.bundle import read_members, read_task
from fewfed.common.models.model import TrainedModel

log = logging.getLogger(__name__)


class LocalApi:
    """Requests take turns at the device, which training gives between its steps."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._loaded: dict[tuple[Path, int | None], TrainedModel] = {}
        self._predicting, self._complaint = threading.Lock(), ""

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
        """With a model of its own, since training may hold the other."""
        served = Served(self._device.settings.folder).current()
        on_torch = any(each.backend == "torch" for each in read_members(served[0]))  # which training shares
        with self._predicting, self._device.turns.taken() if on_torch else nullcontext():
            if served not in self._loaded:
                self._loaded = {}  # to make room first
                self._loaded = {served: TrainedModel(*served, self._device.settings.thread_count)}
            task = read_task(served[0])
            answers = self._loaded[served].predict(rows_in(request, task))
        keys = [*([START, END, *task.window.by] if task.window else []), "prediction", "confidence"]
        reply = [{key: row[key] for key in keys if key in row} for row in answers]
        return json.dumps(reply).encode()

    def tidy(self) -> None:
        """Take in the data file's changes, so that a deleted row does not wait for a run."""
        device = self._device
        try:
            with device.answering, device.turns.taken(), device.local_data() as data, closing(data.cache):
                data.fault()
        except (InputError, OSError, sqlite3.Error) as error:
            if self._complaint != str(error):
                log.warning("%s", error)
            self._complaint = str(error)

    def erase(self, _: bytes) -> bytes:
        """Between two of the server's requests."""
        with self._device.answering, self._device.turns.taken():
            erase(self._device.settings.folder)
        return b""
