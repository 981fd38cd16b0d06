"""The service goes on watching, whatever it waits for. Devices are stand-ins, and the clock is the test's."""

import threading
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from flwr.app import Message

from fewfed.common.flower.grid import InlineGrid
from fewfed.common.flower.messages import unwrap, wrap
from fewfed.common.protocol.payload import PROTOCOL, Payload
from fewfed.common.protocol.serving import Assess
from fewfed.common.recipe.schema import Task
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.fleet.status import status_of
from fewfed.server.fleet.folder import Enrolled, FleetFolder, History, Publication
from fewfed.server.fleet.service import TASK_S, FleetService

TIMED = ["server.fleet.watcher", "server.fleet.service", "server.clients.transport", "deploy.fleet.status"]


class Node:
    def __init__(self, name):
        self.said = {"name": name, "version": version("fewfed"), "protocol": PROTOCOL, "board": "pi4"}
        self.said["consent"] = {"allow_clear": ["all"]}
        self.asked, self.ignores, self.refusal = [], set(), None

    def __call__(self, message):
        self.asked.append(fields := Payload.from_bytes(unwrap(message.content)).fields)
        if fields["verb"] in self.ignores:
            return None
        refuses = fields["verb"] == "publish" and self.refusal
        self.said |= {"served": "new"} if fields["verb"] == "publish" and not refuses else {}
        reply = Payload.failure(self.refusal) if refuses else Payload(self.said)
        return Message(wrap(reply.to_bytes()), reply_to=message)

    def count(self, verb):
        return sum(fields["verb"] == verb for fields in self.asked)


class Site:
    def __init__(self, path, names):
        enrolment.create(fleet := FleetFolder(path / "fleet"), "127.0.0.1:1", None, None)
        self.fleet, self.nodes = fleet, {name: Node(name) for name in names}
        self.now, self.meanwhile, self.grid = 2e9, lambda: None, InlineGrid([*self.nodes.values()])
        for node, name in enumerate(names, 2):
            fleet.save(Enrolled(name=name, board="pi4", public_key="", node=node))

    def sleep(self, seconds):
        self.now += seconds
        self.meanwhile()

    def advance(self, seconds, step=1):
        for _ in range(seconds // step):
            self.service.tick()
            self.now += step

    def alerts(self):
        return [(each.kind, *each.devices) for each in status_of(self.fleet).alerts if each.devices]

    def publish(self):
        self.fleet.save(History(publications=[Publication(id="new", run="run", at=self.now)]))


@pytest.fixture
def site(tmp_path, monkeypatch):
    site, held = Site(tmp_path, "abc"), {"service"}
    clock = SimpleNamespace(time=lambda: site.now, monotonic=lambda: site.now, sleep=site.sleep)
    for module in TIMED:
        monkeypatch.setattr(f"fewfed.{module}.time", clock)
    monkeypatch.setattr(FleetFolder, "is_held", lambda _, role: role in held)
    monkeypatch.setattr(FleetFolder, "bundle", lambda *_: Payload({"model": {}}))
    monkeypatch.setattr("fewfed.server.fleet.service.collection_due", lambda *_: False)
    site.held, site.service = held, FleetService(site.fleet, site.grid)
    site.advance(2)
    return site


def test_it_watches_while_one_device_holds_a_task_up(site):
    site.nodes["a"].ignores, began, seen = {"assess"}, site.now, {}
    task = Task(labels={"x": "x", "y": "y"})
    request = Assess(model={}, task=task, reserved=0.2).payload()
    (site.fleet.tasks / "one").mkdir(parents=True)
    whom = {"levels": {"a": 1}, "names": ["a"]}
    (site.fleet.tasks / "one/request").write_bytes(Payload(request.fields | whom).to_bytes())

    def meanwhile():
        if site.now < began + 100:
            site.grid.nodes.pop(3, None)
            site.nodes["c"].said["faults"] = ["its disk is nearly full"]
        else:
            seen.update(alerts=site.alerts(), awaited=site.fleet.reports().awaited)
            site.now += TASK_S

    site.meanwhile = meanwhile
    site.advance(2)
    assert seen == {"alerts": [("offline", "b"), ("fault", "c")], "awaited": ["a"]}
    assert (site.fleet.tasks / "one/total").exists() and site.fleet.reports().awaited == []
    assert "silent" not in str(site.alerts())


def test_it_knows_who_is_online_while_flower_waits_for_the_rest_of_a_reply(site, monkeypatch):
    seen = []

    def stuck(_):
        del site.grid.nodes[3]
        site.now += 5
        (other := threading.Thread(target=site.service._watcher.stand_in, daemon=True)).start()
        other.join(60)
        seen.append(site.alerts())
        return []

    site.now += 100
    site.advance(1)  # which asks
    monkeypatch.setattr(site.grid, "pull_messages", stuck)
    site.advance(1)
    assert seen == [[("offline", "b")]]


def test_a_service_that_stays_stuck_is_reported(site):
    def kinds_after(seconds):
        for _ in range(seconds // 20):
            site.now += 20
            site.service._watcher.stand_in()
        return [each.kind for each in status_of(site.fleet).alerts if each.kind != "certificate"]

    assert (kinds_after(400), kinds_after(400)) == ([], ["stalled"])
    site.advance(1)
    assert kinds_after(400) == []


def test_a_slow_delivery_holds_up_no_other_and_a_refused_model_is_seldom_sent(site):
    site.nodes["a"].ignores, site.nodes["b"].refusal = {"publish"}, "it reads other columns"
    site.publish()
    site.advance(2)
    assert [each.served for each in status_of(site.fleet).devices] == [None, None, "new"]
    site.advance(500, step=10)
    assert site.alerts() == [("model", "b")] and site.nodes["b"].count("describe") > 2
    assert [node.count("publish") for node in site.nodes.values()] == [1, 1, 1]
    site.nodes["a"].ignores, site.nodes["b"].refusal = set(), None
    site.advance(600, step=10)
    assert not site.alerts() and {each.served for each in status_of(site.fleet).devices} == {"new"}


def test_devices_are_asked_in_a_run_too_and_a_slow_one_less_often(site):
    site.held.add("run")
    site.nodes["a"].said["celsius"] = 71
    site.advance(64)
    assert status_of(site.fleet).devices[0].celsius == 71 and site.nodes["a"].asked[-1]["aside"]
    site.held.remove("run")
    site.advance(2000, step=10)  # so that each answer seems to take ten seconds
    before = site.nodes["a"].count("describe")
    site.advance(930, step=10)
    assert site.nodes["a"].count("describe") - before == 3


def test_a_device_that_is_online_and_never_answers_is_named_unless_a_run_keeps_it_busy(site):
    site.nodes["a"].ignores = {"describe"}
    site.held.add("run")
    site.advance(1000, step=20)
    assert not site.alerts()
    site.held.remove("run")
    site.advance(1400, step=20)
    assert site.alerts() == [("silent", "a")]
    site.nodes["a"].ignores = set()
    site.advance(140, step=20)
    assert not site.alerts()
