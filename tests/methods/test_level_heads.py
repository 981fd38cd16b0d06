"""Whole runs whose levels start from closed-form heads, on engine inline."""

import numpy as np
import pytest
from helpers import TEXTS, classifier_of, lines_of, read_rows, write_rows

import fewfed
from fewfed.client.device import Device
from fewfed.common.models.features import Features
from fewfed.common.models.saved import load_model
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.simulation.tiny import write_project, write_texts
from fewfed.strategies.method import clear_verbs

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    return write_project(tmp_path, method="life", levels={"depths": [3, 1]}, split={"devices": 2}, tune={})


def accuracies(summary):
    return [level["accuracy"] for level in summary["levels"].values()]


@pytest.mark.parametrize("prompt", [True, False])
def test_one_pass_gives_what_each_shallower_model_would(tiny_model, prompt):
    models = [classifier_of(tiny_model, {"depth": depth}, prompt=prompt) for depth in (3, 2, 1)]
    [together] = Features(models[0], TEXTS).at_depths([3, 2, 1]).outputs()
    apart = [next(Features(each, TEXTS).outputs()) for each in models]
    assert np.allclose(together.features, np.hstack([each.features for each in apart]), atol=1e-5)
    assert np.allclose(together.logits, apart[0].logits, atol=1e-5)


def test_heads_cost_each_device_one_pass(run, tmp_path):
    summary = run("rounds=0")
    deep, shallow = (each["phases"] for each in lines_of(tmp_path / "run")[0]["devices"])
    assert min(accuracies(summary)) > 0.9 and deep["sums"]["flops"] == pytest.approx(
        3 * shallow["sums"]["flops"], rel=0.1
    )


def test_heads_alone_need_no_reply_in_clear(recipe):
    assert [clear_verbs(read_recipe(recipe, [f"rounds={count}"])) for count in (0, 1)] == [[], ["lead"]]


def test_combined_sends_nothing_but_masked_sums_and_uses_all_its_parts(run, tmp_path, monkeypatch):
    write_texts(tmp_path / "train.csv", 240)
    answer, asked, arrays = Device.answer, [], set()

    def overheard(self, request, *rest):
        asked.append(Payload.from_bytes(request))
        arrays.update(Payload.from_bytes(reply := answer(self, request, *rest)).arrays)
        return reply

    monkeypatch.setattr(Device, "answer", overheard)
    monkeypatch.setattr("fewfed.strategies.life.guard._FEWEST_GOLD", 0)  # or gold would fill the buffers
    settings = ["split={devices=6, labels=24}", "stream={capacity=8, period=3}", "label.threshold=0.34"]
    summary = run("method=combined", "rounds=1", *settings)
    assert summary["masked"] and len(arrays) == 1 and accuracies(summary)[1] > 0.85
    assert {"tally", "centre", "lead", "compare"} < {each.fields["verb"] for each in asked}
    training = next(each for each in asked if each.fields["verb"] == "rehearse")
    assert [training.fields[key] for key in ("delta", "weighting", "percent")] == ["posterior", "status", 25]
    assert training.arrays["direction"].any()
    assert len(lines_of(tmp_path / "run")[1]["leaders"]["1"]) == 3


def test_a_level_with_one_class_serves_the_model_below_and_harm_is_not_kept(run, tmp_path):
    rows = read_rows(tmp_path / "train.csv")
    owned = [[*row, "a" if row[1] == "fruit" and at % 2 else "b"] for at, row in enumerate(rows)]
    write_rows(tmp_path / "train.csv", [["text", "label", "owner"], *owned])
    settings = ["split.by=owner", "rounds=2", "levels.relay=0", "update.rate=1.0"]
    cured, published = run(*settings), run(*settings[:-1], "stages=['levels']", out="published")
    assert min(accuracies(cured)) > 0.9 and (cured["tuned_levels"], cured["at_chance"]) == ([], False)
    assert cured["levels"]["3"]["serves"] == load_model(tmp_path / "run")[0].tune.depth == 1
    assert published["levels"]["3"]["at_chance"] and published["at_chance"]


def test_a_level_is_tuned_only_if_devices_that_can_run_it_have_labels_enough_to_judge(run, tmp_path):
    summary = run("split.labels=47")
    assert (summary["rounds"], summary["tuning_kept"]) == (1, None)
    run("split.labels=48", "levels.share=0", "rounds=1", out="shallow")
    phases = {each["level"]: each["phases"] for each in lines_of(tmp_path / "shallow")[1]["devices"]}
    assert "train" in phases[1] and "train" not in phases[3] and phases[3]["score"]["flops"]


def test_tuning_that_helps_is_kept_and_a_later_run_goes_on_from_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fewfed.strategies.life.guard.gain_of", lambda *_: (1, 0))
    summary, rows = run("rounds=1", "levels.relay=0"), read_rows(tmp_path / "test.csv")
    run("rounds=0", out="untuned")
    assert summary["tuned_levels"] == [3, 1]
    for depth, level in summary["levels"].items():
        tuned, untuned = (
            load_model(tmp_path / name, int(depth))[1]["weights"] for name in ("run", "untuned")
        )
        answers = fewfed.load(tmp_path / "run", level=int(depth)).predict({"text": row[0]} for row in rows)
        hits = [answer["prediction"] == row[1] for answer, row in zip(answers, rows, strict=True)]
        assert level["accuracy"] == np.mean(hits) and not np.array_equal(tuned, untuned)
    assert min(accuracies(run("rounds=0", out="next", start_from=tmp_path / "run"))) > 0.9
