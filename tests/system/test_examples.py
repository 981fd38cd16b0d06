"""The examples for other people's apps and packages, and the engines that must agree."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from flwr.app import Context, RecordDict
from helpers import FEWFED, ROOT, lines_of, wait_until, write_number_project
from rig import SERVER, network

from fewfed.common.flower.grid import InlineGrid


def run_plain_app(strategy, rounds):
    app = runpy.run_path(str(ROOT / "examples/flower_app/plain_app.py"))
    grid = InlineGrid(
        [lambda sent: app["client"](sent, Context(1, sent.metadata.dst_node_id, {}, RecordDict(), {}))] * 3
    )
    app["server"](grid, Context(1, 1, {}, RecordDict(), {"strategy": strategy, "rounds": rounds}))


def test_a_round_that_is_cut_short_is_named(caplog):
    run_plain_app("life", 2)
    assert "ended inside a round" in caplog.text


@pytest.mark.parametrize(("strategy", "models"), [("fedpa", 1), ("status", 1), ("life", 3)])
def test_a_plain_app_learns_under_stock_start(capsys, caplog, strategy, models):
    run_plain_app(strategy, 6)
    assert "ended inside a round" not in caplog.text
    assert [float(each) > 0.9 for each in re.findall(r"accuracy (\S+)", capsys.readouterr().out)] == [
        True
    ] * models


def test_flower_accepts_the_plain_app(tmp_path):
    app = shutil.copytree(ROOT / "examples/flower_app", tmp_path / "app")
    subprocess.run([Path(FEWFED).with_name("flwr"), "build", "--app", app], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("*.fab"))) == 1


@pytest.mark.system
def test_a_rule_in_its_own_package_gives_one_model_inline_and_on_real_processes(tmp_path):
    source, recipe = (
        shutil.copytree(ROOT / "examples/own_rule", tmp_path / "source"),
        write_number_project(tmp_path),
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path / "site", source], check=True
    )
    recipe.write_text(recipe.read_text().replace('split.by = "user"', "split.devices = 3"))
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}

    def trained(engine, rule):
        settings = ["method=fedavg", "rounds=1", f"merge.rule={rule}", "split.board=pi4"]
        command = [
            FEWFED,
            "run",
            recipe,
            "--out",
            tmp_path / f"{engine}-{rule}",
            "--engine",
            engine,
            "--json",
        ]
        output = subprocess.check_output(
            [*command, *(word for each in settings for word in ("--set", each))], env=variables
        )
        return json.loads(output)["model_sha256"]

    own = trained("inline", "geometric-median")
    assert trained("local", "geometric-median") == own != trained("inline", "mean")


@pytest.mark.system
@pytest.mark.skipif(not find_spec("ray"), reason="Ray is an extra")
def test_every_port_of_ray_takes_its_token(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    run = [FEWFED, "run", write_number_project(tmp_path), "--out", tmp_path / "run", "--engine", "ray"]
    run += ["--set", "method=fedavg", "--set", "rounds=100000"]
    with network([]) as hosts, subprocess.Popen([*hosts.get(SERVER, ()), *run]) as launcher:
        try:
            wait_until(lambda: (tmp_path / "run/rounds.jsonl").exists() and lines_of(tmp_path / "run"))
            probe = [*hosts.get(SERVER, ()), sys.executable, ROOT / "tests/ports.py", str(launcher.pid)]
            answers = subprocess.check_output(probe, text=True).split()
            assert set(answers) == {"401", "403", "UNAUTHENTICATED"}
        finally:
            launcher.terminate()
