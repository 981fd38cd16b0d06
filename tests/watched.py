"""A fleet's folder and real devices in this process, on a clock that a test moves."""

import json
import time

import numpy as np

from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Describe, Publish
from fewfed.common.stats.serving import DAY_S
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.status import status_of
from fewfed.server.fleet.collector import collect
from fewfed.server.fleet.folder import FleetFolder
from fewfed.server.fleet.publishing import publish
from fewfed.server.run.costs import Readings

CENTRES = {"a": [0, 0], "b": [3, 0], "c": [0, 3]}  # as in `write_number_project`


class Watched:
    def __init__(self, path, run, names, **consents):
        self.path, self.fleet, self.random = path, FleetFolder(path / "fleet"), np.random.default_rng(0)
        self.now = (time.time() // DAY_S + 0.5) * DAY_S
        self.skews, self.devices, self.apis, self.away, self.received = {}, {}, {}, set(), []
        self.intercept = lambda name, request, reply: reply
        for name in names:
            self.start(name, **consents.get(name, {}))
        self.fleet.path.mkdir()
        self.publish(run)

    def start(self, name, **consent):
        settings = DeviceSettings(
            name=name,
            identity=name,
            folder=self.path / name,
            board="pi4",
            progress_file=self.path / name / "progress",
            system=self.path / "none",
            consent=Consent(**consent),
        )
        DeviceFolder(settings.folder).write_settings(settings)
        self.devices[name] = Device(settings, ModelCache(), None, lambda: self.now + self.skews.get(name, 0))
        self.apis[name] = LocalApi(self.devices[name])

    def publish(self, run):
        self.model = publish(self.fleet, run).id
        bundle = self.fleet.bundle(self.model)
        replies = self.ask(dict.fromkeys(self.devices, Publish(**bundle.fields).payload(bundle.arrays)))
        assert {reply.fields.get("served") for reply in replies.values()} == {self.model}, replies

    def rows(self, count, classes="abc", unit=1, label=None):
        names = [classes[at % len(classes)] for at in range(count)]
        points = np.array([CENTRES[name] for name in names]) + 0.5 * self.random.standard_normal((count, 2))
        values = points * [1e-3 * unit, 1e3] + [0, 5e6]
        return [
            {"tiny": tiny, "huge": huge} | ({"label": label(name)} if label else {})
            for (tiny, huge), name in zip(values.tolist(), names, strict=True)
        ]

    def classify(self, names, count, **options):
        for name in names:
            self.apis[name].predict(json.dumps(self.rows(count, **options)).encode())

    def feed(self, names, count, **options):
        for name in names:
            self.apis[name].feed(json.dumps(self.rows(count, **options)).encode())
            LocalApi(self.devices[name]).tidy()

    def ask(self, requests):
        replies = {}
        for name, request in requests.items():
            reply = Payload.from_bytes(self.devices[name].answer(request.to_bytes()))
            Readings.taken_from(reply)
            self.received.append((name, request, reply))
            replies[name] = self.intercept(name, request, reply)
        return replies

    def collect(self, days=1):
        """The new periods, after so many days."""
        self.now, before = self.now + days * DAY_S, len(self.fleet.statistics().periods)
        replies = self.ask(dict.fromkeys(self.devices.keys() - self.away, Describe().payload()))
        collect(
            self.fleet, {name: Description.of(each) for name, each in replies.items()}, self.ask, self.now
        )
        return self.fleet.statistics().periods[before:]

    def counts(self, days=1):
        return [(each.devices, each.count) for each in self.collect(days)]

    def status(self, name):
        return status_of(DeviceFolder(self.path / name), self.devices[name].tally)
