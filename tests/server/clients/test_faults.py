"""Slow devices, devices that send garbage, and a disk that fills, on engine inline."""

import errno
import itertools
import os
import stat
import time

import numpy as np
import pytest
from filelock import FileLock
from helpers import lines_of, write_number_project

import fewfed
from fewfed.client.device import Device
from fewfed.client.meters.clock import CancelledError, Clock
from fewfed.client.settings import DeviceSettings, Limits
from fewfed.common.protocol.payload import Payload
from fewfed.server.run.folder import RunFolder

pytestmark = pytest.mark.slow

NOISE = np.random.default_rng(0)
GARBAGE = {
    "noise": lambda array: NOISE.standard_normal(array.shape).astype(array.dtype),
    "huge": lambda array: array * 1e6,
    "reversed": lambda array: -array,
    "short": lambda array: array.ravel()[1:],
}


@pytest.mark.parametrize(
    "settings",
    [
        ["method=fedavg", "rounds=6", "privacy.masking=false"],
        ["method=fedavg", "rounds=6", "merge.rule=median", "privacy.masking=false"],
        ["method=moments", "privacy.masking=false"],
        ["method=moments"],
    ],
    ids=str,
)
def test_two_of_ten_devices_sending_garbage_cost_under_two_points(tmp_path, monkeypatch, settings):
    recipe, answer = write_number_project(tmp_path), Device.answer
    recipe.write_text(recipe.read_text().replace('split.by = "user"', "split.devices = 10"))

    def accuracy(out):
        return fewfed.run(recipe, tmp_path / out, engine="inline", overrides=settings, quiet=True)["accuracy"]

    clean = accuracy("clean")
    for name, spoil in GARBAGE.items():

        def spoilt(self, *request, spoil=spoil):
            reply = Payload.from_bytes(answer(self, *request))
            bad = self.settings.name in ("device-03", "device-07") and "sums" not in reply.arrays
            return Payload(
                reply.fields,
                {key: np.asarray(spoil(each)) if bad else each for key, each in reply.arrays.items()},
            ).to_bytes()

        monkeypatch.setattr(Device, "answer", spoilt)
        assert accuracy(name) >= clean - 0.02 > 0.9
        out = {each["name"] for each in lines_of(tmp_path / name)[-1]["devices"] if each["excluded"]}
        assert out >= {"device-03", "device-07"} and len(out) == (
            2 if "privacy.masking=false" in settings else 7
        )


@pytest.mark.parametrize("method", ["fedavg", "fl2", "moments"])
def test_a_device_ten_times_slower_does_less_and_still_counts(run, tmp_path, method):
    settings = [
        f"method={method}",
        "round.gold_rounds=1",
        "split.labels=40",
        "update.gold_epochs=6",
        "split.board=pi4",
    ]
    run(*settings, "split.gflops=0.0001", out="even")
    deadline_s = 3 * max(line["modelled_s"] for line in lines_of(tmp_path / "even"))
    run(*settings, "split.gflops=[0.0001, 0.00001]", f"round.deadline_s={deadline_s}")
    lines = lines_of(tmp_path / "run")
    assert all(
        sum(cost["modelled_s"] for cost in each["phases"].values()) <= deadline_s
        for line in lines[1:]
        for each in line["devices"]
        if method != "fl2"
    )
    fast, slow = lines[-1]["devices"]
    assert slow["contributed"] and not slow["excluded"] and "work_done" not in fast
    assert method == "moments" or 0 < slow["work_done"] < 1


@pytest.mark.parametrize(
    ("settings", "slept_s"),
    [
        ({}, 0),
        ({"modelled": True}, 0),
        ({"modelled": True, "throttled": True}, 2 + 2),
        ({"limits": Limits(cpu_share=0.25)}, 1),
    ],
)
def test_a_worker_sleeps_until_its_board_or_share_would_have_finished(
    tmp_path, monkeypatch, settings, slept_s
):
    now, work = [0.0], [0, 0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "process_time", lambda: work[1])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.insert(0, now[0] + seconds))
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    device = DeviceSettings(name="a", folder=tmp_path, board="pi4", progress_file=tmp_path, **settings)
    clock = Clock(device, lambda: work[0], 10**6, 60, 60)
    work[:] = 48e9, 1.0
    clock.keep_pace(lambda: True)
    assert now[0] == pytest.approx(slept_s)
    with pytest.raises(CancelledError):
        clock.keep_pace(lambda: False)


def test_a_full_disk_at_any_save_loses_nothing_that_was_saved(run, tmp_path, monkeypatch):
    whole, sync, calls, failures = run("rounds=3", out="whole"), os.fsync, itertools.count(1), 0

    def fill_up(descriptor):
        begun = RunFolder(tmp_path / "run").checkpoint.exists()
        if begun and stat.S_ISREG(os.fstat(descriptor).st_mode) and next(calls) > failures:
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 20))
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", fill_up)
    while not (tmp_path / "run/report.html").exists():
        calls = itertools.count(1)
        try:
            summary = run("rounds=3", resume=True)
        except fewfed.RunError as error:
            failures += 1
            assert "free some room" in str(error) and fewfed.load(tmp_path / "run").predict([{"text": "cat"}])
    assert failures > 4 and not list((tmp_path / "run").rglob("*.draft"))
    assert (summary["model_sha256"], summary["rounds"]) == (whole["model_sha256"], 3)


def test_two_runs_cannot_share_a_folder(run, tmp_path):
    with FileLock(tmp_path / "run" / ".lock"), pytest.raises(fewfed.InputError, match="Another run"):
        run()


def test_a_model_too_large_for_a_message_is_refused_at_once(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fewfed.deploy.workflows.run.MOST_MESSAGE_BYTES", 1000)
    with pytest.raises(fewfed.InputError, match="a message at most"):
        run()
    assert not (tmp_path / "run").exists()
