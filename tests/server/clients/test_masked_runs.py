"""Whole runs under masks, on an inline grid."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import tomli_w
from flwr.app import Error, Message
from helpers import lines_of, write_number_project
from link import ROWS, TABLE, Link, device_named

import fewfed
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.storage.store import HeldStore
from fewfed.common.errors import PodError, RunError
from fewfed.common.flower.messages import unwrap, wrap
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import build_recipe
from fewfed.deploy.workflows.run import launch
from fewfed.server.driver import Driver

pytestmark = pytest.mark.slow
CASES = {
    "auto": ["method=auto", "rounds=1", "split.labels=60", "personal.on_devices=true", "personal.epochs=1"],
    "sampled": ["method=fedavg", "rounds=3", "round.devices=2", "split.labels=4"],
    "fes": ["method=fes", "rounds=1", "round.gold_rounds=1", "round.devices=2", "split.labels=16"],
    "levels": [
        "method=inclusivefl",
        "rounds=1",
        "levels.depths=[2, 1]",
        "levels.ratios=[1, 1]",
        "split.labels=60",
    ],
}


@pytest.mark.parametrize("case", CASES)
def test_masks_change_nothing_in_the_model_nor_does_a_resume(request, tmp_path, monkeypatch, case):
    recipe = (
        request.getfixturevalue("recipe") if case in ("fes", "levels") else write_number_project(tmp_path)
    )
    recipe.write_text(recipe.read_text().replace('split.by = "user"', ""))
    answer, play, seen = Device.answer, Driver._play, set()

    def run(out, *more):
        overrides = [*CASES[case], "split.devices=7", "update.gold_epochs=1", *more]
        return fewfed.run(
            recipe, tmp_path / out, engine="inline", overrides=overrides, quiet=True, resume=True
        )

    def noting(*arguments):
        reply = Payload.from_bytes(content := answer(*arguments))
        seen.update(reply.arrays, reply.fields.keys() & {"status", "error"})
        return content

    clear = run("clear", "privacy.masking=false")
    monkeypatch.setattr(Device, "answer", noting)
    with monkeypatch.context() as cut, pytest.raises(ZeroDivisionError):
        cut.setattr(Driver, "_play", lambda *arguments: play(*arguments) and 1 / 0)
        run("masked")
    masked = run("masked")
    assert (masked["model_sha256"], masked["masked"], clear["masked"]) == (clear["model_sha256"], True, False)
    assert seen == {"words"}  # so no seed was asked for, either


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        (["split.devices=2"], "at least 3 devices"),
        (["split.devices=3", "merge.rule=median"], "own reply to 'train'"),
    ],
)
def test_an_emulated_run_that_cannot_be_masked_goes_on_and_says_so(run, tmp_path, settings, notice):
    assert run("rounds=1", *settings)["masked"] is False
    assert notice in (tmp_path / "run/logs/notices.txt").read_text()
    assert "<td>no</td>" in (tmp_path / "run/report.html").read_text()


class Fleet:
    """Real devices whose owners have agreed to nothing. One that is `away` still describes itself."""

    def __init__(self, tmp_path_factory, names, consenting="", unlabelled=""):
        self.run, self.away, self.verbs = tmp_path_factory.mktemp("run"), {}, []
        owners = {name: 'allow_clear = ["all"]' * (name in consenting) for name in names}
        rows = {name: b'[{"x": 1}]' if name in unlabelled else ROWS for name in names}
        self.devices = [
            device_named(tmp_path_factory.mktemp("d"), name, rows[name], owners[name]) for name in names
        ]
        self.nodes = list(map(self._node, self.devices))

    def train(self, *overrides, regroup=False):
        link = Link(self.nodes, regroup)
        return launch(build_recipe(TABLE, overrides), self.run, link, resume=True)

    def _node(self, device):
        def answer(message):
            self.verbs.append(verb := Payload.from_bytes(content := unwrap(message.content)).fields["verb"])
            if verb != "describe" and len(lines_of(self.run)) >= self.away.get(device.settings.name, 99):
                return Message(Error(5, "node unavailable"), reply_to=message)
            return Message(wrap(device.answer(content)), reply_to=message)

        return answer


@pytest.mark.parametrize(
    ("names", "settings", "reason"),
    [
        ("ab", [], r"none for 'a', 'b'.*allow_clear.*--allow-clear"),
        ("abc", ["merge.rule=median"], r"a only masks.*'train'.*allow_clear"),
        ("abc", ["privacy.masking=false"], r"a only masks.*privacy\.masking is false"),
    ],
)
def test_a_run_that_lacks_consent_is_refused_before_any_work(tmp_path_factory, names, settings, reason):
    with pytest.raises(RunError, match=reason):
        (fleet := Fleet(tmp_path_factory, names)).train(*settings)
    assert set(fleet.verbs) == {"describe"}


def test_an_absence_stops_a_single_pod_with_its_rounds_kept_until_it_regroups(tmp_path_factory):
    (fleet := Fleet(tmp_path_factory, "abcd")).away = {"c": 2, "a": 3}
    for _ in range(2):
        with pytest.raises(PodError, match=r"lacks 'c'\. c: it went offline"):
            fleet.train()
    done = lines_of(fleet.run)
    with pytest.raises(PodError, match="lacks 'a'"):
        fleet.train(regroup=True)
    with pytest.raises(RunError, match="none for 'b', 'd'"):
        fleet.train(regroup=True)
    del fleet.away["a"]
    assert not fleet.train()["masked"] and len(done) == 2 and lines_of(fleet.run)[:2] == done
    assert [each["contributed"] for each in lines_of(fleet.run)[-1]["devices"]] == [True, True, False, True]


def test_a_dropout_costs_its_pod_and_one_trip(tmp_path_factory):
    (fleet := Fleet(tmp_path_factory, "abcdef")).away = {"e": 4}
    assert fleet.train()["masked"] and fleet.verbs.count("reveal") == 3
    reasons = [each["excluded"] for each in lines_of(fleet.run)[-1]["devices"]]
    assert reasons[:4] == [None, None, None, "its pod is incomplete without e"]


def test_a_device_that_only_masks_is_given_no_pod_with_two_whose_sums_are_known(tmp_path_factory):
    fleet = Fleet(tmp_path_factory, "abc", consenting="ab")
    fleet.away, late = {"a": 2, "b": 2}, fleet.nodes.pop()
    with pytest.raises(RunError, match="Every device has failed"):
        fleet.train()
    fleet.nodes.append(late), fleet.away.clear()
    assert not fleet.train()["masked"]
    assert [each["excluded"] for each in lines_of(fleet.run)[-1]["devices"]] == [
        None,
        None,
        "it has no pod yet",
    ]


def test_rows_and_labels_that_arrive_during_a_stage_wait_for_the_next(tmp_path_factory):
    def model(fed):
        (fleet := Fleet(tmp_path_factory, "abc")).away = {"a": 2}
        with pytest.raises(PodError):
            fleet.train()
        LocalApi(fleet.devices[0]).feed(fed), fleet.away.clear()
        return fleet.train()["model_sha256"], fleet.devices[0].settings.folder

    (quiet, _), (fed, folder) = model(b"[]"), model(b'[{"x": 9, "label": "a"}, {"x": 8}]')
    assert fed == quiet
    with closing(HeldStore(folder, "next")) as store:
        store.database.executescript("UPDATE examples SET label = 'b'; DELETE FROM examples WHERE id = 1")
        assert (store.gold(), store.pool().tolist()) == ({2: "b", 3: "a"}, [4])


def test_a_run_does_not_go_on_without_the_pod_that_holds_every_label(tmp_path_factory):
    (fleet := Fleet(tmp_path_factory, "abcdef", unlabelled="def")).away = {"b": 1}
    with pytest.raises(PodError, match="lacks 'b'"):
        fleet.train("method=moments")


def test_a_stop_in_the_server_app_ends_with_the_command_that_regroups(tmp_path, monkeypatch, cli):
    def follow(*_):
        raise RunError(f"{PodError.OPENING}, and it lacks 'b'.")

    control = SimpleNamespace(is_up=True, submit=lambda _: 1, stop=lambda _: None)
    monkeypatch.setattr("fewfed.common.flower.control.Control", lambda *_: control)
    monkeypatch.setattr("fewfed.server.handover.Handover.leave", lambda _: "")
    monkeypatch.setattr("fewfed.deploy.processes.group.ProcessGroup.wait", lambda *_: None)
    monkeypatch.setattr("fewfed.deploy.engines.fleet.follow", follow)
    (recipe := tmp_path / "recipe.toml").write_text(tomli_w.dumps(TABLE))
    status, _, errors = cli("run", recipe, "--out", tmp_path / "run", "--superlink", 1)
    assert status == 1 and errors.split()[-2:] == ["--resume", "--regroup"]
