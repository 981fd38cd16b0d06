"""The status, the metrics and the page of fleets of which only the folders exist."""

import json
import re
import shutil
import subprocess
import time

import httpx
import pytest
from helpers import ROOT
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.dashboard import BROWSER, simulated_fleet
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.fleet.alerts import device_alerts
from fewfed.deploy.fleet.dashboard import dashboard, token_of
from fewfed.deploy.fleet.metrics import metrics_text
from fewfed.deploy.fleet.status import status_of
from fewfed.server.fleet.folder import Enrolled, FleetFolder, Runs

HOSTILE = '<img src=x onerror="alert(1)">\\"}\n`1`'
EXAMPLES = ROOT / "examples/prometheus"


@pytest.fixture
def fleet(tmp_path):
    with simulated_fleet(tmp_path, 6, days=20) as fleet:
        yield fleet


@pytest.fixture
def empty(tmp_path):
    enrolment.create(fleet := FleetFolder(tmp_path / "new fleet"), "127.0.0.1:1", None, None)
    return fleet


def plant_hostile_names(fleet):
    statistics, history, reports = fleet.statistics(), fleet.history(), fleet.reports()
    statistics.periods[-1].shares = statistics.periods[-2].shares = {HOSTILE: 1.0}
    history.publications[-1].run = HOSTILE
    said = reports.devices["store" if "store" in reports.devices else "store-0"]
    said.said = said.said.model_copy(update={"fault": HOSTILE.replace("\n", " ")})
    for record in (statistics, history, reports):
        fleet.save(record)


def samples_of(fleet):
    families = text_string_to_metric_families(metrics_text(status_of(fleet)).decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_check_is_silent_until_there_is_an_alert(empty, cli):
    status, out, _ = cli("fleet", "status", empty.path, "--check")
    assert status == 1 and "The fleet is down" in out and f"fewfed fleet up '{empty.path}'" in out
    with empty.lock("service"):
        assert cli("fleet", "status", empty.path, "--check")[:2] == (0, "")
        empty.save(Enrolled(name="north", board="pi4", public_key=""))
        status, out, _ = cli("fleet", "status", empty.path, "--check")
        assert status == 1 and out.startswith("ALERT  north has never joined.")
        assert cli("fleet", "status", empty.path)[0] == 0
        enrolment.revoke(empty, "north")
        assert cli("fleet", "status", empty.path, "--check")[0] == 0


def test_the_text_the_json_and_the_metrics_have_the_same_alerts(fleet, cli):
    fleet.save(Enrolled(name="new", board="pi5", public_key=""))
    plant_hostile_names(fleet)
    alerts = json.loads(cli("fleet", "status", fleet.path, "--json")[1])["alerts"]
    text, samples = cli("fleet", "status", fleet.path)[1], samples_of(fleet)
    kinds = {"drift": [], "offline": ["garage"], "never_joined": ["new"], "fault": ["store"]}
    assert {each["kind"]: each["devices"] for each in alerts} == kinds
    assert all(each["what"] in text for each in alerts) and "round 3, waiting for workshop" in text
    assert {key[1] for key, count in samples.items() if key[0] == "fewfed_alerts" and count} == kinds.keys()
    online = {name: samples["fewfed_device_online", name] for name in ("kitchen", "garage", "new")}
    assert online == {"kitchen": 1, "garage": 0, "new": 0}
    assert ("fewfed_device_temperature_celsius", "new") not in samples
    assert samples["fewfed_device_epsilon_left", "office"] == 8
    assert samples["fewfed_serving_class_ratio", HOSTILE, "classified"] == 1


def test_a_stalled_service_a_damaged_history_and_a_killed_run_are_told(fleet, tmp_path):
    reports, [*past, running] = fleet.reports(), fleet.runs()
    reports.at = time.time() - 600
    fleet.save(reports)
    (fleet.path / "statistics.json").write_text("{")
    fleet.save(Runs(runs=[running, *past[:2], past[2].model_copy(update={"path": past[0].path})]))
    shutil.rmtree(past[1].path)
    status = status_of(fleet)
    assert [each.kind for each in status.alerts] == ["stalled", "damaged", "offline", "fault"]
    assert status.progress is None and status.runs[0].state == "interrupted"
    assert [bool(each.path) for each in status.runs] == [True, False, False, True]


def test_devices_with_one_trouble_share_an_alert():
    troubles = [(f"d{at}", "offline", "is offline") for at in range(300)]
    troubles += [(name, "resting", f"sits out, since it is at 8{at} °C") for at, name in enumerate("ab")]
    troubles += [(name, "fault", "has a fault: its disk is nearly full") for name in "cd"]
    assert [each.what for each in device_alerts(troubles)] == [
        "d0, d1, d2, d3, d4 and 295 more are offline.",
        "c and d have a fault: its disk is nearly full.",
        "a and b sit out, since it is too hot.",
    ]


def test_the_token_is_private_and_lasts_and_every_route_needs_it(fleet):
    token = token_of(fleet)
    assert fleet.token.stat().st_mode & 0o777 == 0o600 and fleet.token.read_text() == token
    with dashboard(fleet, 0) as url, httpx.Client(base_url=url.partition("?")[0], trust_env=False) as client:
        bearer = {"authorization": f"Bearer {token}"}
        for path in ("/", "/status", "/metrics"):
            assert [client.get(path, headers=each).status_code for each in ({}, bearer)] == [401, 200]
            assert client.post(path, headers=bearer).status_code == 405
        assert client.get("/report", params={"run": str(fleet.path)}, headers=bearer).status_code == 400
    for damage in (b"", token[:9].encode(), bytes(64), b"\xff" * 64):
        fleet.token.write_bytes(damage)
        assert re.fullmatch("[0-9a-f]{64}", token_of(fleet)) and token_of(fleet) != token


def test_a_port_that_cannot_be_had_is_refused_before_anything_starts(empty, fleet, cli):
    status, _, errors = cli("fleet", "up", empty.path, "--dashboard", 1)
    assert status == 2 and "is the SuperLink's" in errors
    with dashboard(fleet, 0) as url:
        status, _, errors = cli("fleet", "up", empty.path, "--dashboard", httpx.URL(url).port)
    assert status == 2 and "Give --dashboard another" in errors and not empty.logs.exists()


def test_the_example_rules_use_only_metrics_that_exist(fleet):
    reports = fleet.reports()
    reports.devices["office"].said = reports.devices["office"].said.model_copy(update={"epsilon_spent": 1.0})
    fleet.save(reports)
    used = set(re.findall(r"fewfed_\w+", (EXAMPLES / "rules.yml").read_text()))
    assert used and used <= {key[0] for key in samples_of(fleet)}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus package")
def test_promtool_accepts_the_examples_and_the_metrics(fleet, tmp_path):
    shutil.copytree(EXAMPLES, copy := tmp_path / "prometheus")
    (copy / "dashboard.token").write_text(token_of(fleet))
    subprocess.run(["promtool", "check", "rules", EXAMPLES / "rules.yml"], check=True)
    subprocess.run(["promtool", "check", "config", copy / "prometheus.yml"], check=True)
    plant_hostile_names(fleet)
    subprocess.run(["promtool", "check", "metrics"], input=metrics_text(status_of(fleet)), check=True)


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_page_when_empty_and_when_large(empty, tmp_path):
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=BROWSER).new_page(), []
        page.set_default_timeout(120_000)
        for event in ("pageerror", "dialog"):
            page.on(event, lambda each: events.append(each))
        page.on("console", lambda each: "ERR_CONNECTION" in each.text or events.append(each))
        with empty.lock("service"), dashboard(empty, 0) as url:
            page.goto(url)
            expect(page.locator("#devices")).to_contain_text(f"fewfed fleet add '{empty.path}'")
            expect(page.locator("#models")).to_contain_text("fewfed run recipe.toml")
        expect(page.locator("#lost")).to_contain_text("does not answer")

        with simulated_fleet(tmp_path, 120, days=20) as fleet, dashboard(fleet, 0) as url:
            plant_hostile_names(fleet)
            page.goto(url)
            rows = page.locator("#devices td.name")
            expect(rows).to_have_count(50)
            assert rows.first.inner_text() == "garage-0" and page.locator(".plots figure").count() == 6
            for part in ("#alerts", "#tiles", "#devices", "#use", "#models"):
                expect(page.locator(part)).to_contain_text(HOSTILE)
            assert not page.locator("img").count()
            page.click("#alerts >> text=List them")
            expect(rows).to_have_count(10)
            page.click("text=Show all")
            page.click("#devices >> text=Show more")
            expect(rows).to_have_count(120)
            page.fill("#search", "WORKSHOP-19 zero2")
            expect(rows).to_have_text(["workshop-19"])

            # An update keeps what the reader has typed, opened and selected.
            page.click("text=Publish it anyway")
            page.click("#models pre")
            fleet.save(Enrolled(name="workshop-190", board="zero2", public_key=""))
            expect(rows).to_have_text(["workshop-190", "workshop-19"])
            assert page.evaluate("getSelection().toString()").strip().endswith("models/model-0")
            assert page.locator("#runs pre").is_visible()
            page.set_viewport_size({"width": 360, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert events == []
