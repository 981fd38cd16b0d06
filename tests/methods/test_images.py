"""Whole runs on images, on engine inline."""

import csv
import io

import pytest
from helpers import ROOT, lines_of, write_image_model, write_picture_project
from PIL import Image

import fewfed
from fewfed.client.device import Device
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.progress import Terminal
from fewfed.deploy.cli.tables import predictions_csv
from fewfed.deploy.workflows.predict import predict as classify

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    return write_picture_project(tmp_path)


def test_fl2_learns_reports_its_labelling_and_sends_no_pseudo_label(run, tmp_path, monkeypatch):
    sent, answer = set(), Device.answer

    def overheard(self, *request):
        reply = answer(self, *request)
        sent.update(Payload.from_bytes(reply).arrays)
        return reply

    monkeypatch.setattr(Device, "answer", overheard)
    assert run("rounds=3", "round.gold_rounds=6")["accuracy"] > 0.7
    last = lines_of(tmp_path / "run")[-1]
    assert 0.2 < last["pseudo_coverage"] < 1 and last["pseudo_accuracy"] > 0.7
    assert [1 / 3 < record["status"] < 1 for record in last["devices"]] == [True, True]
    assert sent == {"delta", "statistics", "share", "count", "loss"}


@pytest.mark.parametrize("method", ["semifl", "fedmatch", "fedcon"])
def test_a_baseline_learns_with_every_devices_pool(run, tmp_path, method):
    summary = run(f"method={method}", "rounds=2", "round.gold_rounds=6", "label.threshold=0.5")
    *_, last = lines_of(tmp_path / "run")
    assert summary["accuracy"] > 0.7 and last["loss"] > 0
    assert [record["contributed"] for record in last["devices"]] == [True, True]


def test_a_loose_test_file_is_named(run, tmp_path):
    (tmp_path / "test" / "down" / "2.png").rename(tmp_path / "test" / "loose.png")
    with pytest.raises(fewfed.InputError, match=r"loose\.png has no label"):
        run()


@pytest.mark.parametrize(("family", "method"), [("dinov2", "auto"), ("vit", "fl2"), ("resnet", "fedavg")])
def test_pretrained_models_run_their_frozen_layers_once(run, tmp_path, family, method):
    model = write_image_model(tmp_path / "model", family)
    settings = ["tune.layers=1", "rounds=2", "round.gold_rounds=1", "split.labels_at=devices"]
    run(f"model={model}", f"method={method}", *settings)
    first, *_, last = (line["devices"][0]["phases"] for line in lines_of(tmp_path / "run"))
    assert "first_pass" in first and "first_pass" not in last


def test_broken_files_are_named_in_training_and_in_predicting(recipe, tmp_path, capsys):
    for part in ("train", "test"):
        (tmp_path / part / "down" / "torn.png").write_bytes(b"\x89PNG")
    summary = fewfed.run(
        recipe, tmp_path / "run", engine="inline", overrides=["method=server-only", "rounds=4"]
    )
    rows = list(
        csv.DictReader(
            io.StringIO(
                predictions_csv(
                    classify(tmp_path / "run", str(tmp_path / "test"), "utf-8", observer=Terminal())
                )
            )
        )
    )
    assert capsys.readouterr().err.count("'down/torn.png': it is damaged") == 3
    assert [row["image"] for row in rows if not row["prediction"]] == ["down/torn.png"]
    assert sum(row["prediction"] == row["label"] for row in rows) / 45 == summary["accuracy"]

    model, path = fewfed.load(tmp_path / "run"), tmp_path / "test" / rows[0]["image"]
    answers = model.predict([{"image": image} for image in (path, path.read_bytes(), Image.open(path))])
    assert {f"{answer['confidence']:.4f}" for answer in answers} == {rows[0]["confidence"]}
    with pytest.raises(fewfed.InputError, match="No such file"):
        model.predict([{"image": "absent.png"}])


def test_a_model_of_the_wrong_kind_is_refused(run, tiny_model):
    with pytest.raises(fewfed.InputError, match="holds images"):
        run(f"model={tiny_model}")
    with pytest.raises(fewfed.InputError, match="not pretrained"):
        run("tune.rule=lora")


def test_the_paper_scale_recipes_are_valid():
    recipes = [read_recipe(path) for path in (ROOT / "benchmarks" / "recipes" / "paper").glob("fl2-*.toml")]
    assert sorted(recipe.model for recipe in recipes) == ["wrn-28-2", "wrn-28-2", "wrn-28-8"]
