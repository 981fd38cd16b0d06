"""Serving statistics, from devices' predictions to the fleet's history and an owner's own figures."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from helpers import write_number_project, write_rows
from watched import Watched

import fewfed
from fewfed.client.storage.local_data import erase
from fewfed.common.errors import InputError
from fewfed.common.protocol.masks import MASKING
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.statistics import AskReady, SumServed
from fewfed.common.stats.serving import DAY_S
from fewfed.deploy.cli.device import status_text
from fewfed.server.clients.pods import maskings_of, new_token
from fewfed.server.fleet.collector import collection_due

LOST = Payload.failure("it did not answer", absent=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The default model, and one trained by gradients, which has no reference."""
    recipe = write_number_project(folder := tmp_path_factory.mktemp("runs"))
    settings = {"default": ["model=kernel", "method=moments"], "mlp": ["method=fedavg", "rounds=2"]}
    for name, overrides in settings.items():
        fewfed.run(recipe, folder / name, engine="inline", overrides=overrides, quiet=True)
    return folder


@pytest.fixture
def site(tmp_path, runs):
    return lambda names, run="default", **consents: Watched(tmp_path, runs / run, names, **consents)


def sum_requests(site):
    return [each for each in site.received if each[1].fields["verb"] == "statistics"]


def forged(site, names, tickets):
    request = SumServed(served=site.model, source="classified", classes=3, tickets=tickets).payload()
    pod = {name: site.devices[name]._masker.public_key for name in names}
    return {name: each.attached(request) for name, each in maskings_of(new_token(), [pod], 3).items()}


def tickets_of(site, names):
    replies = site.ask(dict.fromkeys(names, AskReady(served=site.model, fleet={}).payload()))
    return [ticket for reply in replies.values() for ticket in reply.fields["tickets"].values()]


def test_a_closed_day_leaves_once_as_a_masked_total_and_survives_a_restart(site):
    site = site("xyz")
    for name, count, classes in [("x", 30, "a"), ("y", 20, "b"), ("z", 10, "c")]:
        site.classify(name, count, classes=classes)
    site.start("x")
    assert site.collect(days=0) == []
    [period] = site.collect()
    assert (period.count, period.devices, period.masked) == (60, 3, True)
    assert period.shares == pytest.approx({"a": 1 / 2, "b": 1 / 3, "c": 1 / 6}, abs=0.02)
    assert 0.9 < period.confidence <= 1 and period.unfamiliar < 0.25
    for _, _, reply in sum_requests(site):
        assert list(reply.arrays) == ["words"] and (reply.fields["gold"], reply.fields["pool"]) == (0, 0)
        assert np.median(abs(reply.arrays["words"].view(np.int64))) > 2**60
    assert site.collect() == []
    assert site.status("x").figures["classified"]["7 days"].count == 30


def test_every_call_of_a_burst_is_written_down_before_its_answer(site):
    site = site("x")
    for calls in range(1, 6):
        site.classify("x", 2)
        assert site.status("x").figures["classified"]["today"].count == 2 * calls


def test_an_app_can_ask_for_runners_up_and_a_refused_call_is_not_counted(site):
    site = site("x")
    rows, predict = site.rows(3), site.apis["x"].predict
    answers = json.loads(predict(json.dumps({"rows": rows, "top": 2}).encode()))
    expected = fewfed.load(site.fleet.model(site.model)).predict(rows, top=2)
    assert [row | answer for row, answer in zip(rows, answers, strict=True)] == expected
    assert "prediction_2" in answers[0]
    for query in [{"rows": rows, "top": 0}, {"rows": rows, "top": "2"}, {"rows": rows, "tops": 2}, {}]:
        with pytest.raises(InputError):
            predict(json.dumps(query).encode())
    assert site.status("x").figures["classified"]["today"].count == 3


def test_an_open_file_takes_other_processes_rows_too_and_starts_afresh_once_erased(site, cli, tmp_path):
    site = site("x")
    site.classify("x", 5)
    write_rows(tmp_path / "rows.csv", [["tiny", "huge"], *(row.values() for row in site.rows(20))])
    assert cli("device", "predict", tmp_path / "x", "--input", tmp_path / "rows.csv")[0] == 0
    site.classify("x", 1)
    assert site.status("x").figures["classified"]["7 days"].count == 26
    site.apis["x"].erase(b"")
    site.classify("x", 3)
    assert site.status("x").figures["classified"]["7 days"].count == 3


def test_a_thin_day_is_joined_to_the_next_and_an_idle_device_hides_nobody(site):
    site = site("xyz")
    site.classify("xy", 50), site.classify("z", 6)
    assert site.counts() == []
    replies = site.ask(forged(site, "xyz", tickets_of(site, "xyz")))
    assert replies["z"].error and not replies["z"].arrays  # so the others' masks do not cancel
    site.classify("xy", 20), site.classify("z", 6)
    assert site.counts() == [(3, 52)]


def test_no_row_is_in_two_replies_after_a_retry_a_repair_or_another_pod(site):
    site, lost = site("uvwxyz"), []
    site.classify("uvwxyz", 10)

    def once(name, request, reply):
        first = name == "u" and MASKING in request.fields and not lost
        lost.extend([reply] * first)
        return LOST if first else reply

    site.intercept = once
    assert site.counts() == [(6, 60)]
    assert (sum_requests(site)[-1][2].arrays["words"] == lost[0].arrays["words"]).all()

    site.classify("uvwxyz", 11)
    site.intercept = lambda name, request, reply: LOST if name == "u" and MASKING in request.fields else reply
    assert site.counts() == [(3, 33)]  # the pod of u is lost, though the server may have all its replies
    site.intercept, spent = lambda name, request, reply: reply, sum_requests(site)[-1][1].fields["tickets"]
    site.classify("uvwxyz", 12)
    site.now += DAY_S
    assert all(reply.error for reply in site.ask(forged(site, "uvx", spent)).values())
    name, old, _ = sum_requests(site)[0]
    assert site.ask({name: old})[name].error  # its nonce is forgotten, and its ticket spent
    assert site.counts(days=0) == [(6, 72)]


def test_an_absent_device_blinds_nobody_and_brings_back_a_week_at_most(site):
    site = site("wxyz")
    site.away = {"w"}
    for _ in range(9):
        site.classify("wxyz", 10)
        assert site.counts() == [(3, 30)]
    site.away = set()
    site.classify("wxyz", 10)
    assert site.counts() == [(4, 100)]
    assert tickets_of(site, "w") == []


@pytest.mark.parametrize("days", [-1, -20_000, 400])
def test_a_clock_that_jumps_repeats_no_row_and_stops_nothing(site, days):
    site = site("xyz")
    site.classify("xyz", 10)
    assert site.counts() == [(3, 30)]
    site.skews["x"] = days * DAY_S
    site.classify("xyz", 11)
    assert site.counts() == [(3, 33)]
    site.skews["x"] = 0
    site.classify("xyz", 12)
    assert site.counts() == [(3, 36)]


def test_rows_of_two_models_are_never_added_and_one_with_no_reference_is_watched(site, runs):
    site = site("xyz")
    site.classify("xyz", 15)
    site.publish(runs / "mlp")
    for _ in range(3):
        site.classify("xyz", 60)
        [period] = site.collect()
        assert (period.count, period.model, period.unfamiliar, period.alert) == (180, site.model, None, False)
    assert "its own first weeks" in site.fleet.statistics_in_force().blind_spots[0]
    site.classify("xyz", 60, unit=1000)
    assert site.collect()[0].alert and site.fleet.statistics_in_force().alerts
    site.publish(runs / "default")
    assert site.fleet.statistics_in_force().alerts == []


def test_two_devices_report_only_with_their_owners_consent(site):
    site = site("xy")
    site.classify("xy", 20)
    assert site.counts(days=4) == [] and "allow_clear" in site.fleet.statistics_in_force().blind_spots[0]
    clear = SumServed(served=site.model, source="classified", classes=3, tickets=tickets_of(site, "xy"))
    assert "allow_clear" in site.ask({"x": clear.payload()})["x"].error
    site.start("y", allow_clear=["statistics"])
    [period] = site.collect()
    assert (period.devices, period.count, period.masked, site.fleet.statistics_in_force().blind_spots) == (
        1,
        20,
        False,
        [],
    )
    site.collect()
    assert site.devices["x"].tally.notes(site.model).fleet == {}  # that consent is for the server alone


def test_an_owner_turns_them_off_and_a_budget_withholds_them(site):
    site = site("vwxyz", v={"statistics": False}, w={"epsilon": 8})
    site.classify("vwxyz", 10), site.feed("v", 10)
    site.now += DAY_S
    assert tickets_of(site, "vw") == []
    assert all(reply.error for reply in site.ask(forged(site, "vwx", [])).values())
    assert site.counts(days=0) == [(3, 30)] and len(site.fleet.statistics_in_force().blind_spots) == 2
    assert not (site.path / "v" / "statistics").exists() and "off" in status_text(site.status("v"))
    assert site.status("w").figures["classified"]["7 days"].count == 10
    assert not (site.path / "w" / "privacy.db").exists()


def test_the_model_of_a_private_run_is_not_watched(site):
    site = site("xyz")
    (history := site.fleet.history()).publications[-1].private = True
    site.fleet.save(history)
    site.classify("xyz", 10)
    assert site.counts() == [] and "privacy.epsilon" in site.fleet.statistics_in_force().blind_spots[0]


def test_fed_rows_and_later_labels_are_watched_too(site):
    site = site("xyz")
    site.feed("xyz", 150)
    site.feed("x", 30, label=str)
    assert [(each.source, each.count) for each in site.collect()] == [
        ("fed", 480)
    ]  # the labels are one device's
    assert site.status("x").figures["labelled"]["7 days"].agreement > 0.9
    (
        site.feed("yz", 30, label={"a": "a", "b": "a", "c": "new"}.get),
        site.feed("x", 10),
        site.classify("x", 10),
    )
    [period] = site.collect()  # x may have fed the rows that it classified, so two devices are left
    assert (period.source, period.count, period.agreement) == ("labelled", 90, pytest.approx(5 / 9, abs=0.03))
    [alert] = site.fleet.statistics_in_force().alerts
    assert alert.what.startswith("20 recent labels") and "[task.labels]" in alert.advice


def test_a_device_tells_its_owner_that_it_is_the_odd_one_out(site):
    site = site("wxyz")
    assert "no rows" in status_text(site.status("w"))
    for _ in range(3):
        site.classify("w", 40, unit=9.81), site.classify("xyz", 40)
        site.collect()
    odd, usual = site.status("w"), site.status("x")
    assert (odd.odd_one_out, len(odd.alerts), usual.odd_one_out, usual.alerts) == (True, 1, False, [])
    assert "odd one out" in status_text(odd) and "units" in status_text(odd)


def test_a_file_that_grows_counts_only_its_new_rows(site, cli, tmp_path):
    site = site("x")
    rows = [["tiny", "huge"], *(row.values() for row in site.rows(45))]
    for count, expected in [(30, 30), (30, 30), (45, 45)]:
        write_rows(tmp_path / "rows.csv", rows[: count + 1])
        assert cli("device", "predict", tmp_path / "x", "--input", tmp_path / "rows.csv")[0] == 0
        found = json.loads(cli("device", "status", tmp_path / "x", "--json")[1])
        assert found["figures"]["classified"]["7 days"]["count"] == expected
    erase(tmp_path / "x")
    assert "no rows" in cli("device", "status", tmp_path / "x")[1]


def test_damaged_statistics_cost_a_day_and_never_a_prediction(site):
    site = site("xyz")
    site.classify("xyz", 20)
    for path in (site.path / "x" / "statistics").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    site.start("x")
    site.classify("x", 10)
    assert site.counts() == [(3, 50)]
    (site.path / "y" / "statistics").rename(site.path / "moved")
    (site.path / "y" / "statistics").touch()
    assert len(json.loads(site.apis["y"].predict(json.dumps(site.rows(3)).encode()))) == 3


def test_the_fleet_asks_once_a_day_and_again_only_while_it_has_no_total(site):
    site = site("xyz")
    assert collection_due(site.fleet, site.now)
    site.collect()
    assert [collection_due(site.fleet, site.now + hours * 3600) for hours in (1, 4)] == [False, True]
    site.classify("xyz", 10)
    site.collect()
    due = [collection_due(site.fleet, site.now + hours * 3600) for hours in (4, 12.1, 13, -48)]
    assert due == [False, False, True, True]


def test_nothing_grows_once_the_history_is_full(site, monkeypatch):
    monkeypatch.setattr("fewfed.client.statistics.tally._KEPT_FILES", 4)
    monkeypatch.setattr("fewfed.server.fleet.collector._KEPT_PERIODS", 4)
    monkeypatch.setattr("fewfed.common.stats.drift._BASELINE_PERIODS", 4)
    site, sizes = site("xyz"), []
    for _ in range(12):
        site.classify("xyz", 12)
        site.collect()
        with closing(sqlite3.connect(site.path / "x" / "masks.db")) as masks:
            records = [
                masks.execute(f"SELECT count(*) FROM {name}").fetchone() for name in ("nonces", "pods")
            ]
        lines = (site.fleet.path / "statistics.json").read_text().count("\n")
        sizes.append((len(list(site.path.rglob("*"))), records, lines))
    assert sizes[0] != sizes[7] == sizes[-1]
