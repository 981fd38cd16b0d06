"""Whole runs on engine inline."""

import csv
import random

import pytest
from helpers import lines_of

import fewfed
from fewfed.client.device import Device
from fewfed.common.recipe.reading import presets, read_recipe
from fewfed.deploy.dataset import load_dataset
from fewfed.deploy.tiny import write_model
from fewfed.server import checkpoint

SHORT = ["round.gold_rounds=2", "rounds=3"]


@pytest.mark.parametrize("settings", [["tune.rule=bias"], ["tune.rule=lora"], ["method=fedcls"]], ids=str)
def test_it_learns(run, settings):
    summary = run("rounds=8", "split.labels=120", "update.rate=0.02", "tune.layers=3", *settings)
    assert summary["accuracy"] > 0.7 > 0.45 > (summary["zero_shot_accuracy"] or 0)


def test_the_run_folder_keeps_its_contract(run, tmp_path):
    summary, folder = run("method=fedfsl-bias", *SHORT), tmp_path / "run"
    assert {"recipe.toml", "rounds.jsonl", "summary.json", "model", "checkpoint", "logs"} <= {
        path.name for path in folder.iterdir()
    }
    lines = lines_of(folder)
    assert [(line["round"], line["stage"]) for line in lines] == list(
        enumerate(["gold"] * 2 + ["pseudo"] * 3, 1)
    )
    for key in ["device_cpu_s", "bytes_up", "bytes_down", "energy_j"]:
        assert summary[key] == pytest.approx(sum(line[key] for line in lines)) and summary[key] > 0
    assert (summary["rounds"], summary["devices_joined"], summary["devices_contributed"]) == (5, 2, 2)
    assert (summary["peak_rss_bytes"], summary["energy_source"]) == (None, "modelled")
    assert (summary["gold_only_accuracy"], summary["accuracy"]) == (
        lines[1]["accuracy"],
        lines[-1]["accuracy"],
    )
    assert set(lines[2]["devices"][0]["phases"]) == {"first_pass", "label", "train"}


def test_no_rounds_leave_the_zero_shot_model(run):
    summary = run("rounds=0")
    assert (summary["rounds"], summary["accuracy"]) == (0, summary["zero_shot_accuracy"])


def test_without_test_rows_scores_are_unknown(run, recipe):
    recipe.write_text(recipe.read_text().replace('test = "test.csv"', ""))
    summary = run()
    assert summary["accuracy"] is summary["zero_shot_accuracy"] is summary["macro_f1"] is None


def test_the_servers_labels_cost_the_devices_nothing(run):
    summary = run("split.labels_at=server")
    assert summary["model_sha256"] != run("rounds=0", out="untrained")["model_sha256"]
    assert (summary["device_cpu_s"], summary["devices_joined"], summary["devices_contributed"]) == (0, 2, 0)


@pytest.mark.parametrize("method", presets())
def test_a_run_cut_off_during_any_save_resumes_to_the_same_model(run, tmp_path, monkeypatch, method):
    settings = [f"method={method}", *SHORT]
    whole = run(*settings, out="whole")
    write, saves = checkpoint.write_atomically, iter(range(10**6))

    def fail_every_other_save(path, content):
        if path.suffix == ".safetensors" and next(saves) % 2:
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(checkpoint, "write_atomically", fail_every_other_save)
    cuts = 0
    while not (tmp_path / "run" / "summary.json").exists():
        try:
            resumed = run(*settings, resume=True)
        except KeyboardInterrupt:
            cuts += 1
            assert len(fewfed.load(tmp_path / "run").predict([{"text": "cat"}])) == 1
    assert cuts >= 3
    assert (resumed["model_sha256"], resumed["rounds"]) == (whole["model_sha256"], whole["rounds"])


@pytest.mark.parametrize("method", presets())
def test_hidden_labels_and_test_rows_steer_nothing(run, recipe, tmp_path, method):
    settings = [f"method={method}", *SHORT]
    before = run(*settings)["model_sha256"]
    shares = load_dataset(read_recipe(recipe)).shares.values()
    gold = {example.inputs[0] for share in shares for example in share if example.label}
    for name in ["train.csv", "test.csv"]:
        header, *rows = csv.reader((tmp_path / name).read_text().splitlines())
        hidden = [row for row in rows if row[0] not in gold]
        for row, label in zip(
            hidden, random.Random(0).sample([row[1] for row in hidden], len(hidden)), strict=True
        ):
            row[1] = label
        (tmp_path / name).write_text("\n".join(map(",".join, [header, *rows])))
    assert run(*settings, out="permuted")["model_sha256"] == before


def test_the_seed_matters_and_the_caches_size_does_not(run):
    settings = ["method=fedfsl-bias", *SHORT]
    usual = run(*settings)["model_sha256"]
    assert run(*settings, "cache.limit_bytes=0", out="uncached")["model_sha256"] == usual
    assert run(*settings, "seed=1", out="reseeded")["model_sha256"] != usual


def test_a_shared_cache_spares_the_second_run_its_first_pass(run, tmp_path):
    for out in ["first", "second"]:
        run(f"cache.folder={tmp_path / 'shared'}", out=out)
    phases = [lines_of(tmp_path / out)[0]["devices"][0]["phases"] for out in ["first", "second"]]
    assert ["first_pass" in each for each in phases] == [True, False]


@pytest.mark.parametrize("method", presets())
def test_no_text_or_path_travels(run, tmp_path, monkeypatch, method):
    traffic, answer = [], Device.answer

    def overheard(self, request, wanted):
        traffic.extend([request, answer(self, request, wanted)])
        return traffic[-1]

    monkeypatch.setattr(Device, "answer", overheard)
    run(f"method={method}", *SHORT)
    assert len(traffic) > 10
    assert not [secret for secret in [b"apple", b"green", bytes(tmp_path)] if secret in b"".join(traffic)]


def test_a_run_is_never_overwritten_or_resumed_as_another(run, tmp_path, monkeypatch):
    summary = run()
    with pytest.raises(fewfed.InputError, match="already holds a finished run"):
        run()
    with pytest.raises(fewfed.InputError, match="began with seed = 0"):
        run("seed=1", resume=True)
    with pytest.raises(fewfed.InputError, match="not a run folder"):
        run(out="", resume=True)
    assert run(resume=True) == summary

    monkeypatch.setattr("fewfed.client.training.train", lambda *_: 1 / 0)
    with pytest.raises(fewfed.RunError, match="Every device has failed"):
        run(out="failed")
    assert "ZeroDivisionError" in (tmp_path / "failed" / "logs" / "devices.log").read_text()
    (tmp_path / "train.csv").write_text((tmp_path / "train.csv").read_text().replace("cat", "dog"))
    with pytest.raises(fewfed.InputError, match="data has changed"):
        run(out="failed", resume=True)


def test_another_masked_model_runs_with_a_notice(recipe, tmp_path, capsys):
    model = write_model(tmp_path / "other", "electra")
    assert fewfed.run(recipe, tmp_path / "run", engine="inline", overrides=[f"model={model}"])["rounds"] == 2
    assert "stock forward pass" in capsys.readouterr().err


def test_local_refuses_what_would_not_fit_in_memory(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("fewfed.deploy.engines.local._FLOWER_BYTES", 1e15)
    with pytest.raises(fewfed.InputError, match="--engine inline"):
        fewfed.run(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()
