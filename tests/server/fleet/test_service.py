"""A fleet's runs, publishing and tasks, with its service and devices in this process."""

import json
import random
import shlex
import shutil
import threading
from importlib.metadata import version

import httpx
import numpy as np
import pytest
from helpers import lines_of, plant, read_rows, write_rows

import fewfed
from fewfed import InputError, RunError
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings, Limits
from fewfed.client.storage.served import Served
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.models.bundle import bundle_of
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.serving import Confusions
from fewfed.common.recipe.reading import build_recipe
from fewfed.deploy.cli.fleet_status import status_text
from fewfed.deploy.cli.results import scores_text
from fewfed.deploy.doctor.fleet import fleet_findings
from fewfed.deploy.engines.fleet import FleetEngine
from fewfed.deploy.engines.inline import node_of
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.fleet.dashboard import dashboard
from fewfed.deploy.fleet.status import status_of
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.deploy.simulation.tiny import write_model, write_texts
from fewfed.deploy.workflows.evaluate import on_fleet
from fewfed.deploy.workflows.run import launch
from fewfed.server.driver import Driver
from fewfed.server.fleet import publishing
from fewfed.server.fleet.folder import Enrolled, FleetFolder
from fewfed.server.fleet.service import FleetService
from fewfed.server.run.job import Joining

pytestmark = pytest.mark.slow

INA219 = {"sys/class/hwmon/hwmon0/name": "ina219", "sys/class/hwmon/hwmon0/power1_input": 5_000_000}


class Site(FleetEngine):
    def __init__(self, path, model):
        enrolment.create(FleetFolder(path / "fleet"), "127.0.0.1:1", None, None)
        super().__init__(FleetFolder(path / "fleet"), Joining(wait_s=0, real=True))
        self.path, self.model, self.fleet, self.devices, self.traffic = path, model, self._fleet, [], []
        self.rows, self.steward_grid = read_rows(write_texts(path / "all.csv", 400)), InlineGrid([])
        write_rows(path / "labels.csv", [["text", "label"], *self.rows[:64]])

    def add(self, name, labelled=0, **settings):
        rows = self.rows[64 + 60 * len(self.devices) :][:60]
        data = write_rows(
            self.path / f"{name}.csv",
            [["text", "label"], *rows[:labelled], *(row[:1] for row in rows[labelled:])],
        )
        usual = {
            "identity": name,
            "threads": 1,
            "data": data,
            "approved": [str(self.model)],
            "system": self.path / "none",
            "consent": Consent(allow_clear=["all"]),
        }
        folder = self.path / name
        device = Device(
            DeviceSettings(
                name=name, folder=folder, board="pi4", progress_file=folder / "p", **usual | settings
            ),
            ModelCache(),
            None,
        )
        answer = device.answer
        device.answer = lambda request, *rest: (
            self.traffic.extend([request, reply := answer(request, *rest)]) or reply
        )
        self.devices.append(device)
        self.fleet.save(Enrolled(name=name, board="pi4", public_key="", node=len(self.devices) + 1))
        self.steward_grid.nodes[len(self.devices) + 1] = node_of(device)
        return device

    def run(self, folder, job, classifiers):
        own = [Device(settings, ModelCache(), None) for settings in settings_of(folder, job)]
        grid = InlineGrid(list(map(node_of, self.devices)))
        Driver(folder, job, grid, classifiers, lambda request, _: own[0].answer(request)).run()

    def train(self, out, *overrides, earlier=None):
        table = {
            "method": "moments",
            "model": str(self.model),
            "threads": 1,
            "task": {"template": "{text} it is {mask}"},
        }
        recipe = build_recipe(table | {"data": {"server": str(self.path / "labels.csv")}}, overrides)
        return launch(
            recipe,
            self.path / out,
            self,
            resume=True,
            earlier=earlier and self.path / earlier,
        )

    def reported(self, text):
        """Whether `fleet status` comes to say it, once every device has been asked again."""
        self.ask_again()
        return publishing.waited(lambda: text in status_text(status_of(self.fleet)), 60)

    def ask_again(self):
        for link in self.service._watcher._links.values():
            link.due_at = link.offer_at = 0

    def served(self):
        return [Served(device.settings.folder).id for device in self.devices]


@pytest.fixture
def site(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("fewfed.client.storage.local_data.RUN_SETTLE_S", 0.01, raising=False)
    monkeypatch.setattr("fewfed.deploy.doctor.fleet.link_findings", lambda _: [])
    site, over = Site(tmp_path, tiny_model), threading.Event()

    def look_after():
        service = site.service = FleetService(site.fleet, site.steward_grid)
        with site.fleet.lock("up"), site.fleet.lock("service"):
            while not over.wait(0.05):
                service.tick()

    (thread := threading.Thread(target=look_after)).start()
    yield site
    over.set()
    thread.join()


def test_a_run_on_shuffled_labels_is_not_published_over_a_good_model(site):
    first, _ = site.add("a"), site.add("b")
    assert site.train("good")["publication"]["published"]
    good, labels = site.served(), [label for _, label in site.rows[:64]]
    assert good == [site.fleet.published().id] * 2
    for seed in range(3):
        shuffled = zip((text for text, _ in site.rows), random.Random(seed).sample(labels, 64), strict=False)
        write_rows(site.path / "labels.csv", [["text", "label"], *shuffled])
        publication = site.train(f"shuffled-{seed}")["publication"]
        assert not publication["published"] and "fewfed fleet publish" in publication["verdict"]
    assert site.served() == good

    def prediction():
        return json.loads(LocalApi(first).predict(b'[{"text": "cat dog owl hen"}]'))[0]

    before = prediction()
    for run, same in [("shuffled-0", False), ("good", True)]:
        assert "2 of 2" in publishing.delivery_text(
            site.fleet, publishing.publish(site.fleet, site.path / run)
        )
        assert (site.served() == good, prediction() == before) == (same, same)
    assert before["prediction"] == "animal" and f"good ({good[0]})" in status_text(status_of(site.fleet))


def test_a_worse_model_waits_and_a_better_one_replaces_a_bad_one(site, cli):
    site.add("a")
    untrained = ["method=fedavg", "rounds=0"]
    published = [
        site.train(out, *settings)["publication"]["published"]
        for out, settings in [("bad", untrained), ("good", []), ("worse", untrained)]
    ]
    assert published == [True, True, False]

    status = status_of(site.fleet)
    assert [each.published for each in status.runs] == published
    assert [each.reason for each in status.publications] == [each.reason for each in status.runs[:2]]
    assert "held-out labels right" in status.runs[2].reason
    with dashboard(site.fleet, 0) as url:
        address = httpx.URL(url).copy_with(path="/report").copy_add_param("run", status.runs[1].id)
        report = httpx.get(address, trust_env=False)
    assert "<h1>good</h1>" in report.text and "'unsafe-inline'" in report.headers["content-security-policy"]

    shutil.rmtree(site.path / "bad")
    assert cli(*shlex.split(status.publications[0].command)[1:])[0] == 0
    last = status_of(site.fleet).publications[-1]
    assert (last.run, last.reason, [last.id]) == ("bad", "the operator went back to it", site.served())


def test_only_counts_come_back_and_held_out_labels_are_never_fitted(site):
    site.add("a", labelled=30), site.add("b", labelled=20)
    site.train("run", "method=fedavg", "rounds=1")
    scores = on_fleet(site.path / "run", site.fleet)
    replies = [each.arrays for each in map(Payload.from_bytes, site.traffic) if "count" in each.arrays]
    assert sum(reply["count"] for reply in replies) + scores.held_out.rows == scores.scores.rows == 50
    assert "from 2 devices" in scores_text(scores)
    assert scores.scores.set_aside[0]["accuracy"] == pytest.approx(scores.scores.accuracy)
    assert not [
        secret
        for secret in [b"apple", b"green", bytes(site.path), bytes(site.model)]
        if secret in b"".join(site.traffic)
    ]


def test_a_fleet_of_three_trains_scores_and_compares_under_masks_in_the_same_pod(site):
    for name in "abc":
        site.add(name, labelled=20, consent=Consent())
    assert site.train("bad", "method=fedavg", "rounds=0")["masked"]
    pods = site.fleet.pods()
    assert "held-out labels right" in site.train("good")["publication"]["verdict"]
    assert on_fleet(site.path / "good", site.fleet).scores.rows == 60 and site.fleet.pods() == pods != []
    assert {name for reply in site.traffic[1::2] for name in Payload.from_bytes(reply).arrays} == {"words"}
    status = status_of(site.fleet)
    assert status.publications[-1].masked and [each.pod for each in status.devices] == [1, 1, 1]
    del site.steward_grid.nodes[2]
    with pytest.raises(RunError, match="0 devices answered"):
        on_fleet(site.path / "good", site.fleet)


def test_new_rows_alone_cost_a_pass_and_deleted_ones_leave_the_sums(site):
    site.add("a")
    first = site.train("first")
    write_rows(site.path / "a.csv", [["text"], *(row[:1] for row in site.rows[74:124] + site.rows[300:306])])
    assert site.train("second", earlier="first")["flops"] < first["flops"] / 6
    sums = [reply for reply in map(Payload.from_bytes, site.traffic) if "soft" in reply.arrays]
    assert (sums[0].arrays["count"], sums[-1].arrays["count"]) == (60, 56)


def test_devices_that_do_not_fit_are_named_before_any_work(site, monkeypatch):
    fetched = []
    site.add("sound")
    site.add("columns").settings.data.write_text("body\nfig\n")
    site.add("model", approved=[str(write_model(site.path / "other", hidden_size=16))])
    site.add("hub", approved=["someone/else"])._approved_models._find = fetched.append
    with pytest.raises(RunError) as raised:
        site.train("run")
    assert [line.split()[0] for line in str(raised.value).splitlines()] == [
        "columns",
        "model",
        "hub",
        "Correct",
    ]
    assert "no column 'text'" in str(raised.value) and "has not approved" in str(raised.value) and not fetched
    assert [(each.state, each.reason) for each in status_of(site.fleet).runs] == [
        ("failed", str(raised.value))
    ]
    site.asked = site.asked.model_copy(update={"skip_misfits": True})
    assert site.train("run")["devices_joined"] == 1
    assert [each.state for each in status_of(site.fleet).runs] == ["finished"]
    assert "lacks the published model: its owner has not" in status_text(status_of(site.fleet))


def test_a_model_with_code_of_its_own_is_refused_and_the_code_never_runs(site):
    site.model = write_model(site.path / "coded")
    config = json.loads((site.model / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForMaskedLM": "own.Model"},
    }
    plant(site.model, {"config.json": json.dumps(config), "own.py": f"open({str(site.path / 'ran')!r}, 'w')"})
    site.add("a")
    with pytest.raises(InputError, match="Cannot load"):
        site.train("run")
    assert not (site.path / "ran").exists()


def test_a_mixed_fleet_finishes_with_each_devices_own_source_of_energy(site, caplog):
    site.add("measured", system=plant(site.path / "one", INA219))
    site.add("none")
    site.add(
        "unreadable", system=plant(site.path / "two", INA219 | {"sys/class/hwmon/hwmon0/power1_input": ""})
    )
    assert site.train("run")["energy_source"] == "ina219+modelled"
    measured, none, unreadable = lines_of(site.path / "run")[-1]["devices"]
    assert (measured["energy_coverage"], none["energy_source"], unreadable["energy_source"]) == (
        "the supply line, for a shunt of 0.01 ohm",
        "modelled",
        "modelled",
    )
    assert measured["phases"]["sums"]["energy_j"] == measured["phases"]["sums"]["measured_j"] > 0
    assert unreadable["phases"]["sums"]["measured_j"] is None and caplog.text.count("the sensor failed") == 1


def test_an_owners_limits_have_a_device_sit_out(site):
    site.add("cool")
    site.add("frugal", limits=Limits(daily_energy_j=1e-9))
    site.add(
        "hot",
        system=plant(
            site.path / "hot-system",
            {
                "sys/class/thermal/thermal_zone0/type": "cpu-thermal",
                "sys/class/thermal/thermal_zone0/temp": 83000,
            },
        ),
    )
    site.add(
        "weak", system=plant(site.path / "weak-system", {"usr/bin/vcgencmd": "#!/bin/sh\necho throttled=0x1"})
    )
    site.train("run", "privacy.masking=false")
    reasons = [each["excluded"] for each in lines_of(site.path / "run")[-1]["devices"]]
    assert [each and each.partition("since ")[2] for each in reasons] == [
        None,
        "it has spent today's energy budget",
        "it is at 83 °C",
        "it is short of power",
    ]
    assert len(set(site.served())) == 1


def test_a_device_of_the_first_protocol_is_named_and_is_sent_nothing_else(site, monkeypatch):
    serve, asked = Device._serve, []

    def as_released(device, request, *rest):
        if device.settings.name != "old":
            return serve(device, request, *rest)
        asked.append((request.fields["verb"], "setup" in request.fields))
        return Payload({"name": "old", "version": version("fewfed"), "board": "pi4", "served": "earlier"})

    monkeypatch.setattr(Device, "_serve", as_released)
    site.add("new"), site.add("old")
    with pytest.raises(RunError, match=r"old runs fewfed \S+ \(protocol 1\).*new kit"):
        site.train("run")
    site.asked = site.asked.model_copy(update={"skip_misfits": True})
    assert "old did not take it: it runs fewfed" in site.train("run")["publication"]["verdict"]
    assert set(asked) == {("describe", False)} and site.reported("(protocol 1)")
    [finding] = fleet_findings(site.fleet)
    assert finding.state == "fault" and finding.found.startswith("old runs fewfed")


def test_a_model_for_other_columns_is_refused_and_the_working_one_stays(site, cli):
    device = site.add("a")
    site.train("good")
    good = site.served()
    write_rows(site.path / "other.csv", [["body", "label"], *site.rows[:64]])
    (recipe := site.path / "other.toml").write_text(
        f'method = "moments"\nmodel = "{site.model}"\ntask.inputs = ["body"]\ndata.train = "other.csv"'
    )
    fewfed.run(recipe, site.path / "other", engine="inline", overrides=["split.devices=1"], quiet=True)
    status, out, errors = cli("fleet", "publish", site.fleet.path, site.path / "other")
    assert status == 1 and "a did not take it: the model reads other columns" in out and "'a'" in errors
    assert (
        site.served() == good and json.loads(LocalApi(device).predict(b'[{"text": "cat"}]'))[0]["prediction"]
    )
    assert cli("fleet", "publish", site.fleet.path, site.path / "good")[0] == 0
    assert publishing.waited(lambda: not list(fleet_findings(site.fleet)), 60)

    other = bundle_of(site.path / "other")
    Served(device.settings.folder).switch(other, device._approved_models.under(other), None)
    publishing.publish(site.fleet, site.path / "other")
    assert site.reported("cannot predict with the model that it serves")
    assert "cannot predict" in next(fleet_findings(site.fleet)).found


def test_a_missing_data_file_is_reported_while_its_rows_go_on_training(site):
    data = site.add("a", labelled=20).settings.data
    site.train("first")
    data.unlink()
    site.train("second")
    assert "a has a fault: its data file is missing" in (site.path / "second/logs/notices.txt").read_text()
    assert site.reported("its data file is missing") and status_of(site.fleet).devices[0].gold == 20
    assert [each.state for each in fleet_findings(site.fleet)] == ["fault"]
    assert bytes(site.path) not in b"".join(site.traffic)


def test_damage_on_a_device_is_reported_without_its_path_and_a_model_is_sent_again(site):
    device = site.add("a")
    site.train("first")
    (record := device.settings.folder / "served/served.json").write_bytes(b"")
    site.ask_again()
    assert publishing.waited(record.read_bytes, 60)
    with device.answering:
        (device.settings.folder / "examples.db").write_bytes(b"")
    with pytest.raises(RunError, match="a does not fit this run: one of its stored files is damaged"):
        site.train("second")
    assert site.reported("stored files is damaged") and bytes(site.path) not in b"".join(site.traffic)


def test_a_run_says_why_a_device_or_its_labels_are_left_out(site):
    site.add("a").settings.data.write_text("text,Category,Notes,notes\nfig,fruit,a,b\n")
    site.add("b")._description = lambda _: 1 / 0
    site.train("run")
    notices = (site.path / "run/logs/notices.txt").read_text()
    assert "a has a column 'category'" in notices
    assert notices.count('b is online, and could not join: "ZeroDivisionError') == 1


def test_a_model_that_was_never_scored_on_the_fleet_is_not_replaced_on_spoilt_labels():
    chance = {"fitted": np.array([[13, 12], [13, 13]]), "reserved": np.array([[3, 3], [4, 3]])}
    sound = {"fitted": np.array([[22, 3], [4, 22]]), "reserved": np.array([[5, 1], [1, 6]])}
    confusions = [
        Confusions(**{side: np.pad(confusion, (0, 1)) for side, confusion in each.items()})
        for each in (chance, sound)
    ]
    assert [publishing.verdict(each, each, None)[0] for each in confusions] == [False, True]


def test_each_device_scores_and_serves_its_own_level(site):
    site.add("a", labelled=20), site.add("b", labelled=20)
    site.train("run", "method=life", "levels.depths=[3, 1]", "levels.ratios=[1, 1]", "rounds=1")
    asked = [
        each.fields for each in map(Payload.from_bytes, site.traffic) if each.fields.get("verb") == "assess"
    ]
    assert sorted(fields["level"] for fields in asked) == [1, 3]
    site.add("late")
    assert publishing.waited(lambda: site.served()[2], 60)
    assert Served(site.path / "late").current()[1] == 1
