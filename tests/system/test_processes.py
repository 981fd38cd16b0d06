"""Real SuperLinks, SuperNodes and workers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from helpers import FEWFED, ROOT, lines_of, wait_until, write_light_project, write_picture_project
from ports import answers_under

import fewfed
from fewfed.deploy.processes.group import alive
from fewfed.server.run.folder import RunFolder

pytestmark = pytest.mark.system


@pytest.fixture
def start(tmp_path):
    """Start or resume a local run, and return it and its processes once a round is done."""
    launchers, rounds_file = [], tmp_path / "local" / "rounds.jsonl"

    def start(recipe, *settings):
        options = [word for setting in settings for word in ("--set", setting)]
        command = [FEWFED, "run", recipe, "--out", tmp_path / "local", "--resume", *options]
        launchers.append(launcher := subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        wait_until(lambda: rounds_file.exists() and "\n" in rounds_file.read_text())
        return launcher, psutil.Process(launcher.pid).children(recursive=True)

    yield start
    for launcher in launchers:
        launcher.kill()
        launcher.communicate()


def test_a_local_run_leaves_no_process_if_killed_and_resumes_to_the_inline_model(
    start, recipe, run, tmp_path
):
    settings = ["method=fedfsl-bias", "round.gold_rounds=1", "rounds=2"]
    launcher, processes = start(recipe, *settings)
    launcher.kill()
    assert launcher.wait(30) == -signal.SIGKILL
    wait_until(lambda: not any(alive(process.pid) for process in processes), 10)
    launcher, _ = start(recipe, *settings)
    assert launcher.wait(240) == 0

    local, inline = json.loads((tmp_path / "local" / "summary.json").read_text()), run(*settings)
    assert local["model_sha256"] == inline["model_sha256"]
    assert local["peak_rss_bytes"] > 10**8 or sys.platform != "linux"


def test_a_local_run_refuses_strangers_and_leaves_no_process_if_stopped(start, tmp_path):
    launcher, processes = start(write_light_project(tmp_path, 2))
    psutil.Process(int(RunFolder(tmp_path / "local").server_pid.read_text())).suspend()
    commands = " ".join(" ".join(process.cmdline()) for process in processes if alive(process.pid))
    assert "flower-superlink" in commands and "flower-supernode" in commands and "--token" not in commands
    # The SuperLink's two ports, and one for each device.
    assert answers_under(launcher.pid) == ["401", "401", "401", "UNAUTHENTICATED"]
    launcher.terminate()
    assert launcher.wait(30) == 1
    wait_until(lambda: not any(alive(process.pid) for process in processes), 10)


def test_a_run_outlives_one_worker_and_fails_with_the_last(start, tmp_path):
    launcher, processes = start(write_light_project(tmp_path, 2))
    workers = [
        process for process in processes if alive(process.pid) and "fewfed.client.worker" in process.cmdline()
    ]
    workers[0].kill()
    wait_until(lambda: any(each["excluded"] for each in lines_of(tmp_path / "local")[-1]["devices"]))
    workers[1].kill()
    _, error = launcher.communicate(timeout=120)
    assert launcher.returncode == 1
    assert "did not count: its worker did not answer" in error
    assert "Every device has failed" in error and "--resume" in error
    assert not any(alive(process.pid) for process in processes)


def test_two_smoke_runs_at_once_one_of_them_from_a_wheel(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True)
    shutil.rmtree(source)
    # The new environment borrows our dependencies. A path named in a .pth file has its own .pth files
    # ignored, so the editable fewfed is not among them.
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    install = ["install", "--no-deps", "--no-index", *tmp_path.glob("*.whl")]
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", environment / "bin" / "python", *install], check=True
    )
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for script in [*Path(FEWFED).parent.glob("flower-*"), *Path(FEWFED).parent.glob("flwr*")]:
        body = script.read_text().replace(str(Path(FEWFED).parent), str(environment / "bin"))
        (environment / "bin" / script.name).write_text(body)
        (environment / "bin" / script.name).chmod(0o755)

    runs = [
        subprocess.Popen(
            [program, "smoke", "--out", tmp_path, "--limit", "400", "--json"],
            stdout=subprocess.PIPE,
            cwd=tmp_path,
            env={"PATH": os.defpath, "HOME": str(tmp_path)},
        )
        for program in (FEWFED, environment / "bin" / "fewfed")
    ]
    outputs = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    for summary in map(json.loads, outputs):
        assert summary["devices_contributed"] == 2
        assert (Path(summary["logs"]) / "superlink.log").stat().st_size


def test_images_pass_through_real_processes_to_the_inline_model(tmp_path):
    recipe, short = write_picture_project(tmp_path), ["rounds=1", "round.gold_rounds=1", "split.devices=1"]
    local, inline = (
        fewfed.run(recipe, tmp_path / engine, engine=engine, overrides=short)
        for engine in ("local", "inline")
    )
    assert local["model_sha256"] == inline["model_sha256"]
    assert lines_of(tmp_path / "local")[-1]["pseudo_accuracy"] > 0


def test_smoke_keeps_to_its_time_limit(tmp_path):
    result = subprocess.run(
        [FEWFED, "smoke", "--out", tmp_path, "--limit", "1"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "more than 1 s" in result.stderr


def test_three_levels_outlive_a_leader(recipe, tmp_path):
    """The device that would lead dies in mid-round, and the other of its level takes over."""
    settings = [
        "method=life",
        "stages=['levels']",
        "levels.depths=[3, 2, 1]",
        "levels.ratios=[2, 1, 1]",
        "split.devices=4",
        "rounds=1",
    ]
    options = [word for setting in [*settings, "split.labels=120"] for word in ("--set", setting)]
    with subprocess.Popen([FEWFED, "run", recipe, "--out", tmp_path / "run", *options]) as launcher:
        try:
            wait_until((tmp_path / "run/checkpoint/work/devices/device-1/cache").exists)
            for process in psutil.Process(launcher.pid).children():
                if any(word.endswith("device-1/settings.json") for word in process.cmdline()):
                    process.kill()
            assert launcher.wait(300) == 0
        finally:
            launcher.kill()
    [line] = lines_of(tmp_path / "run")
    assert line["leaders"] == {"2": ["device-2"], "1": ["device-3"]}
    assert "did not answer" in line["devices"][0]["excluded"]
    assert list(json.loads((tmp_path / "run" / "summary.json").read_text())["levels"]) == ["3", "2", "1"]
