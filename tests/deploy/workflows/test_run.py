"""Whole runs on engine inline."""

import csv
import itertools
import random
from dataclasses import replace

import pytest
from helpers import lines_of
from pins import FEW, SHORT, short

import fewfed
from fewfed.client.device import Device
from fewfed.client.update import loop
from fewfed.common.recipe.reading import presets, read_recipe
from fewfed.deploy.simulation.tiny import write_model
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.server.run import checkpoint


@pytest.mark.parametrize("settings", [["tune.rule=lora"], ["task.prompt=false"], ["method=fedcls"]], ids=str)
def test_it_learns(run, settings):
    summary = run("rounds=5", "split.labels=120", "update.rate=0.01", *settings)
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


def run_with_cuts(run, tmp_path, monkeypatch, settings):
    """Interrupt every other save of the checkpoint, and resume until the run ends."""
    write, saves, cuts = checkpoint.write_arrays, itertools.count(), 0

    def fail_every_other_save(path, content):
        if next(saves) % 2:
            raise KeyboardInterrupt
        write(path, content)

    monkeypatch.setattr(checkpoint, "write_arrays", fail_every_other_save)
    while True:
        try:
            summary = run(*settings, resume=True)
        except KeyboardInterrupt:
            cuts += 1
            assert len(fewfed.load(tmp_path / "run").predict([{"text": "cat"}])) == 1
        else:
            assert cuts >= 3
            return summary


def overheard(monkeypatch):
    """A list that gains every request and reply."""
    traffic, answer = [], Device.answer

    def noting(self, request, *rest):
        traffic.extend([request, answer(self, request, *rest)])
        return traffic[-1]

    monkeypatch.setattr(Device, "answer", noting)
    return traffic


def shuffle_hidden_labels(recipe, settings):
    """Those of the pool and of the test rows."""
    shares = load_dataset(read_recipe(recipe, settings)).shares.values()
    gold = {example.inputs[0] for share in shares for example in share if example.label}
    for path in map(recipe.with_name, ["train.csv", "test.csv"]):
        header, *rows = csv.reader(path.read_text().splitlines())
        hidden = [row for row in rows if row[0] not in gold]
        labels = random.Random(0).sample([row[1] for row in hidden], len(hidden))
        for row, label in zip(hidden, labels, strict=True):
            row[1] = label
        path.write_text("\n".join(map(",".join, [header, *rows])))


@pytest.mark.slow
@pytest.mark.parametrize("method", presets())
def test_no_text_travels_and_neither_cuts_nor_hidden_labels_change_the_model(
    run, recipe, tmp_path, monkeypatch, method
):
    """Three claims share two runs, since there are many presets."""
    settings, traffic = short(method), overheard(monkeypatch)
    whole = run(*settings, out="whole")
    assert len(traffic) > 10
    assert not [secret for secret in [b"apple", b"green", bytes(tmp_path)] if secret in b"".join(traffic)]
    shuffle_hidden_labels(recipe, settings)
    resumed = run_with_cuts(run, tmp_path, monkeypatch, settings)
    assert (resumed["model_sha256"], resumed["rounds"]) == (whole["model_sha256"], whole["rounds"])


def test_the_seed_matters_and_the_caches_size_does_not(run):
    settings = short("fedfsl-bias")
    usual = run(*settings)["model_sha256"]
    assert run(*settings, "cache.limit_bytes=0", out="uncached")["model_sha256"] == usual
    assert run(*settings, "seed=1", out="reseeded")["model_sha256"] != usual


def test_a_shared_cache_spares_the_second_run_its_first_pass(run, tmp_path):
    for out in ["first", "second"]:
        run(f"cache.folder={tmp_path / 'shared'}", out=out)
    phases = [lines_of(tmp_path / out)[0]["devices"][0]["phases"] for out in ["first", "second"]]
    assert ["first_pass" in each for each in phases] == [True, False]


def test_a_run_is_never_overwritten_or_resumed_as_another(run, tmp_path, monkeypatch):
    summary = run()
    with pytest.raises(fewfed.InputError, match="already holds a finished run"):
        run()
    with pytest.raises(fewfed.InputError, match="began with seed = 0"):
        run("seed=1", resume=True)
    with pytest.raises(fewfed.InputError, match="not a run folder"):
        run(out="", resume=True)
    assert run(resume=True) == summary

    monkeypatch.setattr("fewfed.client.update.loop.train", lambda *_: 1 / 0)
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
    monkeypatch.setattr("fewfed.deploy.engines.local.FLOWER_BYTES", 1e15)
    with pytest.raises(fewfed.InputError, match="--engine inline"):
        fewfed.run(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_paces_count_grows_until_it_covers_the_pool(run, tmp_path, monkeypatch):
    counts, train = [], loop.train

    def briefly(training, *rest):
        counts.append(len(training.examples))
        return train(replace(training, examples=training.examples[:1]), *rest)

    monkeypatch.setattr(loop, "train", briefly)
    run("method=fedfsl-bias", "split.devices=1", "split.labels=0", "label.pace=[1, 1, 5]", "rounds=21")
    assert counts == [*range(6, 121, 6), 120]


@pytest.mark.parametrize("encoder", [False, True])
def test_the_filter_runs_once_and_spares_the_rest_of_the_pool(run, tmp_path, encoder):
    settings = [
        "method=fes",
        *SHORT,
        "update.batch=12",
        "keep.minimum=10",
        *[f"keep.encoder={tmp_path / 'tiny-model'}"] * encoder,
    ]
    run(*settings)
    run(*settings, "keep.rule=all", out="unfiltered")
    first, second, unfiltered = (
        lines_of(tmp_path / out)[at]["devices"][0]["phases"]
        for out, at in [("run", 3), ("run", 4), ("unfiltered", 4)]
    )
    assert "filter" in first and "filter" not in second
    assert (first["filter"]["flops"] > 0) == encoder
    assert 0 < second["centre"]["flops"] < unfiltered["centre"]["flops"] / 2
    assert second["label"]["flops"] == 0  # it reuses the pass


@pytest.mark.slow
def test_trials_are_metered_and_resume_like_any_round(run, tmp_path, monkeypatch):
    settings = [
        "method=fes",
        "round.gold_rounds=2",
        "rounds=5",
        "label.search=quick",
        "keep.minimum=10",
        *FEW,
    ]
    whole = run(*settings, out="whole")
    trials = [line for line in lines_of(tmp_path / "whole") if line["trial"]]
    assert len(trials) == 9 and all(line["flops"] > 0 for line in trials)
    assert run_with_cuts(run, tmp_path, monkeypatch, settings)["model_sha256"] == whole["model_sha256"]


def test_a_text_column_with_nothing_in_it_is_refused(run, tmp_path):
    (tmp_path / "train.csv").write_text("text,body,label\n,cat,animal\n,fig,fruit\n")
    with pytest.raises(fewfed.InputError, match="no input under 'text'"):
        run()
    (tmp_path / "train.csv").write_text("text,label\n")
    with pytest.raises(fewfed.InputError, match="a header and no rows"):
        run()


def test_a_budget_that_ends_during_the_warm_up_keeps_the_opening(run, tmp_path):
    run("method=fes", *SHORT, out="whole")
    opening, gold, *_ = lines_of(tmp_path / "whole")
    assert (opening["stage"], gold["stage"]) == ("opening", "gold")
    assert opening["flops"] < gold["flops"]
    cut = run("method=fes", *SHORT, f"budget.energy_j={opening['energy_j'] + 1.1 * gold['energy_j']}")
    alone = run("method=fes", "rounds=0", "round.gold_rounds=0", "label.centred=false", out="alone")
    assert (cut["rounds"], cut["model_sha256"]) == (2, alone["model_sha256"])


def test_without_labels_there_is_no_gold_only_score_and_a_prompt_is_needed(run):
    assert run("method=fes", "split.labels=0", "rounds=1")["gold_only_accuracy"] is None
    with pytest.raises(fewfed.InputError, match="nothing to learn from"):
        run("method=moments", "split.labels=0", "rounds=0", "task.prompt=false", out="other")


def test_a_model_whose_outputs_overflow_fails_the_run(run):
    with pytest.raises(fewfed.RunError, match=r"lower update\.rate"):
        run("update.rate=1e30", "update.gold_epochs=1", "update.batch=64", "rounds=1")


def test_the_closing_follows_an_early_stop_and_reads_each_text_once(run, tmp_path):
    run("method=fes", "round.gold_rounds=1", "rounds=9", "stop.patience=1", "update.rate=1e-30")
    *_, last, closing = lines = lines_of(tmp_path / "run")
    assert (last["stage"], closing["stage"]) == ("pseudo", "closing") and len(lines) < 12
    assert closing["devices"][0]["phases"]["sketch"]["flops"] == 0


def test_a_model_that_cannot_read_the_script_is_refused(run, tmp_path):
    (tmp_path / "train.csv").write_text("text,label\n" + "แมวและสุนัข,animal\nมะม่วงสุก,fruit\n" * 20, "utf-8")
    with pytest.raises(fewfed.InputError, match=r"cannot read 100% of the text.*xlm-roberta-base"):
        run()
