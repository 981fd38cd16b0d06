"""Exported models, in an interpreter that cannot import fewfed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import write_image_model, write_number_project, write_picture_project

import fewfed
from fewfed.deploy.simulation.tiny import write_model
from fewfed.deploy.workflows.export import export

# With -S no .pth file is read, and an editable fewfed is found through one.
WITHOUT_FEWFED = """
import importlib.util, json, sys
sys.path.append(sys.argv[1])
assert importlib.util.find_spec("fewfed") is None
jobs = json.load(sys.stdin)
sys.path.append(next(iter(jobs)))
from classifier.model import Model
print(json.dumps({folder: Model(folder).predict(rows) for folder, rows in jobs.items()}))
"""


@pytest.mark.slow
def test_every_kind_of_model_predicts_the_same_without_fewfed(recipe, tmp_path):
    texts = [{"text": text} for text in ["cat owl", "", "<mask> fig", "red " * 300, "apple the hen"]]
    (tmp_path / "numbers").mkdir()
    numbers, pictures = (
        write_number_project(tmp_path / "numbers", 8),
        write_picture_project(tmp_path / "images"),
    )
    series = [json.loads(line) for line in (tmp_path / "numbers/test.jsonl").read_text().splitlines()[:5]]
    images = [{"image": str(path)} for path in sorted((tmp_path / "images/test").glob("*/*"))[::9]]
    (tmp_path / "lengths.csv").write_text("text,label\ncat,1\ncat dog,2\nfig fig red,3\n")
    (scores := tmp_path / "scores.toml").write_text(
        """method = "fedavg"
        model = "tiny-model"
        data.train = "lengths.csv"
        task = { inputs = "text", range = [0, 4] }"""
    )
    cases = {
        "moments": (recipe, texts, ["method=moments"]),
        "centred": (recipe, texts, ["method=fes", "round.gold_rounds=1"]),
        "lora": (recipe, texts, ["tune.rule=lora", "update.rate=0.03"]),
        "everything": (recipe, texts, ["method=fedfsl", "tune.layers=all", "round.gold_rounds=1"]),
        "electra": (recipe, texts, ["method=moments", f"model={write_model(tmp_path / 'other', 'electra')}"]),
        "level": (recipe, texts, ["method=life", "levels.depths=[3, 1]"]),
        "regression": (scores, texts, []),
        "series": (numbers, series, ["method=fedavg", "model=cnn1d", "task.scale=log"]),
        "lenet": (pictures, images, ["round.gold_rounds=1"]),
        **{
            family: (
                pictures,
                images,
                ["method=auto", f"model={write_image_model(tmp_path / family, family)}"],
            )
            for family in ("vit", "resnet")
        },
    }
    jobs, expected = {}, {}
    for name, (path, rows, settings) in cases.items():
        run, out, level = tmp_path / "runs" / name, tmp_path / "out" / name, 1 if name == "level" else None
        fewfed.run(path, run, engine="inline", overrides=["rounds=1", *settings], quiet=True)
        export(run, out, level)
        jobs[str(out)], expected[str(out)] = rows, fewfed.load(run, level=level).predict(rows)
    command = [sys.executable, "-S", "-c", WITHOUT_FEWFED, Path(torch.__file__).parents[1]]
    output = subprocess.check_output(command, input=json.dumps(jobs), text=True, cwd=tmp_path / "out")
    for folder, answers in json.loads(output).items():
        for key in ("prediction", "confidence"):
            wanted = [row[key] for row in expected[folder]]
            assert [row[key] for row in answers] == pytest.approx(wanted, abs=1e-3), folder
    assert json.loads((tmp_path / "out/level/config.json").read_text())["num_hidden_layers"] == 1


def test_the_card_keeps_a_class_name_as_text_and_nothing_is_overwritten(run, recipe, tmp_path):
    run('task.labels."<b>|x"=good', "rounds=0")
    export(tmp_path / "run", tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert r"\<b\>\|x" in card and str(tmp_path) not in card
    with pytest.raises(fewfed.InputError, match="already exists"):
        export(tmp_path / "run", tmp_path / "out")
