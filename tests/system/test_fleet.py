"""Two months of a fleet: kits, TLS and keys, in network namespaces where those are allowed."""

import csv
import json
import re
import shlex
import sqlite3
import sys
import tarfile
import tomllib
from contextlib import ExitStack, closing, contextmanager
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import httpx
import pytest
import tomli_w
from helpers import ROOT, lines_of, read_rows, write_rows
from playwright.sync_api import expect, sync_playwright
from ports import answers_under
from prometheus_client.parser import text_string_to_metric_families
from rig import FEWFED, SERVER, Rig, network, until
from serving_statistics import check_only_a_total_left, record_replies, serve_a_day

from benchmarks.dashboard import BROWSER
from fewfed.client.storage.store import Store
from fewfed.common.flower import commands as flower
from fewfed.common.flower.control import write_app
from fewfed.common.flower.credentials import loopback_credentials, new_node_key
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.processes.group import ProcessGroup, environment, reserve_port
from fewfed.deploy.simulation.tiny import TOPICS, write_model, write_texts
from fewfed.server.fleet.folder import FleetFolder, Settings

pytestmark = pytest.mark.system
DEVICES = ["north", "south", "west"]
RECIPE = """method = "moments"
model = "tiny-model"
threads = 1
task.template = "{text} it is {mask}"
data.server = "labels.csv"
round.deadline_s = 180
"""
STARTS_A_RUN = """
import grpc, socket, sys
host, port, control_port, authority = sys.argv[1:]
channel = grpc.secure_channel(f"{host}:{port}", grpc.ssl_channel_credentials(open(authority, "rb").read()))
try:
    channel.unary_unary("/flwr.proto.Control/StartRun")(b"", timeout=30)
except grpc.RpcError as error:
    print(error.code().name, socket.socket().connect_ex((host, int(control_port))) != 0)
"""
CLOCK_FINDING = """
import datetime, pathlib, sys
from flwr.client.grpc_rere_client import node_auth_client_interceptor as signing
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.doctor.link import link_findings
signing.now = lambda: datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=int(sys.argv[2]))
*_, last = link_findings(DeviceFolder(pathlib.Path(sys.argv[1])).uplink)
print(last.check, last.state)
"""
SENT_APP = """
import pathlib, sqlite3
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from fewfed.common.flower.messages import unwrap, wrap
from fewfed.common.protocol.payload import Payload

server = ServerApp()
client = ClientApp()
client.train()(lambda message, _: Message(wrap(Payload({"name": "sent"}).to_bytes()), reply_to=message))

@server.main()
def main(grid, context):
    config = context.run_config
    with sqlite3.connect(config["database"], timeout=60) as database:  # what nodes are told that this run is
        database.execute("UPDATE task SET type = ? WHERE fab_hash = ?", [config["kind"], grid.run.fab_hash])
    [reply] = grid.send_and_receive(
        [Message(wrap(Payload({"verb": "describe"}).to_bytes()), int(config["node"]), "train")]
    )
    fields = {} if reply.has_error() else Payload.from_bytes(unwrap(reply.content)).fields
    pathlib.Path(config["answer"]).write_text(fields.get("name") or reply.error.reason)
"""


def check_ports(rig, name):
    script, children = [sys.executable, ROOT / "tests/ports.py"], rig.group.children
    answers = rig.call(*script, children["fleet"].pid, rig.fleet / "ca.crt")
    assert answers.splitlines() == ["401", "401", "UNAUTHENTICATED"]  # the second is the dashboard's
    assert rig.call(*script, children[name].pid, on=name).splitlines() == ["401"]
    files = [rig.fleet / each for each in ("control.token", "executor.secret", "flower/credentials.yaml")]
    files += [rig.fleet / "dashboard.token"]
    files += [rig.device(name) / each for each in ("loopback/executor.secret", "worker.sock")]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


def check_what_nodes_were_sent(rig):
    """Of a run and of the fleet service, beside their messages."""
    with closing(sqlite3.connect(rig.fleet / "state.db", timeout=60)) as database:
        assert set(database.execute("SELECT override_config FROM run")) == {("{}",)}
        apps = [ZipFile(BytesIO(content)) for [content] in database.execute("SELECT content FROM fab")]
    assert apps
    for app in apps:
        [value] = tomllib.loads(app.read("pyproject.toml").decode())["tool"]["flwr"]["app"]["config"].values()
        assert value.isalnum() and not any(b"/tmp" in app.read(each) for each in app.namelist())


def check_sent_apps(rig, name):
    """The operator sends an app with a ClientApp of its own, as each type of task that a node takes."""
    [node] = [node for node, each in FleetFolder(rig.fleet).roster().items() if each == name]
    for kind, expected in [("flwr-agentapp", "runs only fewfed's ClientApp"), ("flwr-serverapp", name)]:
        app, answer = write_app(rig.home / kind, ""), rig.home / f"{kind}.txt"
        project = tomllib.loads((app / "pyproject.toml").read_text())
        config = {"kind": kind, "node": node, "answer": answer, "database": rig.fleet / "state.db"}
        project["tool"]["flwr"]["app"] |= {
            "components": {"serverapp": "sent_app:server", "clientapp": "sent_app:client"},
            "config": {key: str(value) for key, value in config.items()},
        }
        (app / "pyproject.toml").write_text(tomli_w.dumps(project))
        (app / "sent_app.py").write_text(SENT_APP)
        rig.call("env", f"FLWR_HOME={rig.fleet / 'flower'}", "flwr", "run", app)
        until(lambda: answer.exists() and answer.read_text())  # noqa: B023
        assert expected in answer.read_text()
    [home] = {each.environ()["FLWR_HOME"] for each in rig.processes(name, "flower-supernode")}
    assert not [path for folder in (Path(home), rig.device(name)) for path in folder.rglob("sent_app*")]


def address_in(log):
    until(lambda: "?token=" in log.read_text())
    return re.search(r"http://\S+", log.read_text())[0]


@contextmanager
def open_page(rig):
    """The dashboard, in a browser on the server's loopback. None where there is no browser."""
    if BROWSER is None:
        yield None
        return
    launcher = rig.home / "browser"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*rig.hosts.get(SERVER, ()), BROWSER])} "$@"\n')
    launcher.chmod(0o700)
    expect.set_options(timeout=300_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=launcher).new_page()
        page.set_default_timeout(300_000)
        page.goto(address_in(rig.group.log("fleet")))
        page.evaluate("window.neverReloaded = true")
        yield page
        assert page.evaluate("window.neverReloaded")


def check_a_stop_during_a_run(rig, page):
    """While the run waits for west's link to come back, which takes most of a minute."""
    expect(page.locator("#awaited b")).to_have_text(["west"])
    rig.group.stop("south")
    expect(page.locator("#alerts")).to_contain_text(re.compile("south (is|and west are) offline"))
    expect(page.locator("#progress")).to_contain_text("Running first")
    rig.power_on("south")
    expect(page.locator("#alerts")).not_to_contain_text("south")


def check_metrics(rig, page):
    def fetched(path, token):
        script = """async ([path, token]) => {
            const reply = await fetch(path, {headers: token ? {Authorization: `Bearer ${token}`} : {}});
            return [reply.status, await reply.text()];
        }"""
        return page.evaluate(script, [path, token])

    assert {fetched(path, token)[0] for path in ("/", "/metrics") for token in (None, "wrong")} == {401}
    families = text_string_to_metric_families(
        fetched("/metrics", (rig.fleet / "dashboard.token").read_text())[1]
    )
    [serving] = [each.samples for each in families if each.name == "fewfed_device_serves_published"]
    assert {each.labels["device"]: each.value for each in serving} == dict.fromkeys(DEVICES, 1)


def test_two_months(tmp_path, monkeypatch):
    texts = read_rows(write_texts(tmp_path / "all.csv", 480))
    early, colours = (
        [row for row in texts if row[1] != "colour"],
        [row for row in texts if row[1] == "colour"],
    )
    write_rows(tmp_path / "labels.csv", [["text", "label"], *early[:40]])
    write_rows(tmp_path / "new.csv", [["text"], *([" ".join(words)] for words in TOPICS.values())])
    (recipe := tmp_path / "recipe.toml").write_text(RECIPE)
    pools = {name: [[text] for text, _ in early[40 + at : 190 : 3]] for at, name in enumerate(DEVICES)}
    model = write_model(tmp_path / "tiny-model")
    record_replies(monkeypatch, received := tmp_path / "received")

    with ExitStack() as stack:
        rig = Rig(stack, tmp_path, stack.enter_context(network(DEVICES)), dashboard=True)

        def predictions(name="north"):
            output = rig.on_device(name, "predict", "--input", tmp_path / "new.csv")
            return [row["prediction"] for row in csv.DictReader(output.splitlines())]

        def train(out, *options):
            return rig.start(
                out, [*FEWFED, "run", recipe, "--fleet", rig.fleet, "--out", tmp_path / out, *options]
            )

        for name, pool in pools.items():
            write_rows(tmp_path / f"{name}.csv", [["text"], *pool])
            rig.install(name, "--data", tmp_path / f"{name}.csv", "--model", model, allow_clear=False)

        # The first month. In mid-round, one link goes silent for good.
        with open_page(rig) as page:
            first = train("first", "--wait", 600)
            until(lambda: (tmp_path / "first/rounds.jsonl").exists() and lines_of(tmp_path / "first"))
            rig.cut("west")
            if page:
                check_a_stop_during_a_run(rig, page)
            assert first.wait(600) == 0, rig.group.log("first").read_text()
            if page:
                expect(page.locator("#models")).to_contain_text("served by 3 devices")
                check_metrics(rig, page)
        assert rig.fewfed("fleet", "status", rig.fleet, "--check") == ""
        assert all(record["contributed"] for record in lines_of(tmp_path / "first")[-1]["devices"])
        assert "3 of 3 devices serve it" in rig.group.log("first").read_text()
        assert "from a masked run" in rig.fewfed("fleet", "status", rig.fleet)
        used = {
            name: [text for text, _ in texts[200 + 40 * at :][: 12 + at]] for at, name in enumerate(DEVICES)
        }
        for path in received.iterdir():  # the run's, among them those of the server's own worker
            path.unlink()
        serve_a_day(rig, used)
        assert predictions()[:2] == ["fruit", "animal"]
        probe = [
            sys.executable,
            "-c",
            STARTS_A_RUN,
            rig.host,
            rig.port,
            rig.control_port,
            rig.fleet / "ca.crt",
        ]
        assert rig.call(*probe, on="north").split() == ["UNIMPLEMENTED", str(bool(rig.hosts))]

        clocks = [
            rig.call(sys.executable, "-c", CLOCK_FINDING, rig.device("north"), ahead_s, on="north")
            for ahead_s in (0, 20)
        ]
        assert [each.split() for each in clocks] == [["clock", "ok"], ["clock", "fault"]]

        # The rows of the second month come now, since one that has gone takes a minute to be deleted.
        write_rows(
            tmp_path / "north.csv", [["text"], *pools["north"][1:], *([text] for text, _ in colours[:60])]
        )
        check_what_nodes_were_sent(rig)
        check_sent_apps(rig, "north")
        check_only_a_total_left(rig, received, used)

        # Nobody else gets in.
        check_ports(rig, "north")
        enrolment.create(other := FleetFolder(tmp_path / "other"), f"{rig.host}:{rig.port}", None, None)
        (unknown_key := tmp_path / "stranger.key").write_bytes(new_node_key()[0])
        rig.group.stop("west")
        rig.fewfed("fleet", "revoke", rig.fleet, "west")
        rig.group.stop("south")
        trusted, address = rig.fleet / "ca.crt", f"{rig.host}:{rig.port}"
        credentials = loopback_credentials(tmp_path / "credentials")
        intruders = [
            (trusted, None),
            (trusted, unknown_key),
            (trusted, rig.device("west") / "node.key"),
            (other.authority, rig.device("south") / "node.key"),
        ]
        for at, security in enumerate(intruders):
            command = flower.supernode_command(address, reserve_port(stack), credentials, *security)
            node = rig.start(f"intruder-{at}", command, on="west")
            assert node.wait(120) != 0 and "SuperNode ID" not in rig.group.log(f"intruder-{at}").read_text()

        # The second month: new rows of a new class, labels given on the device, and an upgrade.
        with closing(Store(rig.device("north"))) as store:
            until(lambda: store.sizes()[0] == 109)
        asked = list(csv.DictReader(rig.on_device("north", "suggest", "--count", 30).splitlines()))
        truth = dict(texts)
        write_rows(
            tmp_path / "answers.csv",
            [asked[0], *([row["text"], truth[row["text"]], row["row_id"]] for row in asked)],
        )
        fed = json.loads(rig.on_device("north", "feed", "--input", tmp_path / "answers.csv", "--json"))
        assert (fed["answered"], fed["stored"], fed["unknown_labels"]) == (30, 109, ["colour"])
        key = (rig.device("north") / "node.key").read_bytes()
        rig.install("north")  # which allows replies in clear, since it will be alone
        assert (rig.device("north") / "node.key").read_bytes() == key and "colour" not in predictions()
        recipe.write_text(RECIPE + "[task.labels]\n" + "".join(f'{topic} = "{topic}"\n' for topic in TOPICS))
        second = train("second", "--from", tmp_path / "first", "--wait-for", 1)
        assert second.wait(600) == 0, rig.group.log("second").read_text()
        assert predictions() == list(TOPICS), rig.group.log("second").read_text()

        # A device that was off catches up, and going back is one command.
        rig.power_on("south")
        until(
            lambda: (
                (rig.device("south") / "served").resolve().name
                == (rig.device("north") / "served").resolve().name
            )
        )
        assert "2 of 2 devices serve it" in rig.fewfed("fleet", "publish", rig.fleet, tmp_path / "first")
        status = rig.status()
        assert (status["north"]["gold"], status["north"]["pool"], status["west"]["state"]) == (
            30,
            79,
            "revoked",
        )
        rig.group.stop("fleet")
        assert "colour" not in predictions()


def test_a_fleet_of_format_1_comes_up_guarded_with_the_nodes_that_it_had(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    roster = (fleet := FleetFolder(tmp_path / "fleet")).roster()
    with ProcessGroup(tmp_path) as group, ExitStack() as ports:
        listen = f"{flower.LOOPBACK}:{reserve_port(ports)}"
        fleet.save(Settings(address=listen, listen=listen, control_port=reserve_port(ports)))
        enrolment.renew(fleet)
        command = [*FEWFED, "fleet", "up", fleet.path, "--dashboard", "0"]
        up = group.start("up", command, environment(group.scratch))
        until(lambda: up.poll() is not None or "is up" in group.log("up").read_text())
        assert answers_under(up.pid, fleet.authority) == ["401", "401", "UNAUTHENTICATED"]
        metrics = httpx.get(
            httpx.URL(address_in(group.log("up"))).copy_with(path="/metrics"), trust_env=False
        )
        assert 'fewfed_device_joined{device="north"} 1' in metrics.text
    assert fleet.roster() == roster != {}
