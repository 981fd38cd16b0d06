"""FeS tunes more layers where held-out labels ask for it, and nowhere else."""

import csv
import json

import pytest
from helpers import lines_of

import fewfed
from fewfed.common.boards import BOARDS, FLOWER_BYTES
from fewfed.common.models.saved import build_encoder, load_model
from fewfed.common.models.source import find_model
from fewfed.common.recipe.reading import build_recipe, read_recipe
from fewfed.common.recipe.schema import Tune
from fewfed.common.seeds import generator
from fewfed.deploy.simulation.tiny import TOPICS
from fewfed.deploy.workflows.memory import within_budget
from fewfed.server.run.checkpoint import Checkpoint

pytestmark = pytest.mark.slow

FES = ["method=fes", "tune.layers=1", "split.rows=60", "split.labels=42", "split.devices=6"]
FES += ["round.gold_rounds=2", "rounds=1", "update.batch=12", "data.test_rows=8"]
MORE = "tune.most_layers=all"


def write_labelled(path, label_of):
    random, rows = generator("deepening"), [["text", "label"]]
    for topic in list(TOPICS) * 20:
        rows.append([" ".join(random.choice(TOPICS[topic], 12)), label_of(topic, random)])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return f"data.train={path}"


@pytest.fixture
def hard(tmp_path):
    """No frozen feature tells these labels."""
    return write_labelled(tmp_path / "hard.csv", lambda _, random: random.choice(list(TOPICS)))


def tuned_layers(run):
    encoder, model = load_model(run)
    pretrained = build_encoder(encoder.source, encoder.task, encoder.tune).weights()
    moved = [name for name, change in encoder.named(model["weights"] - pretrained).items() if change.any()]
    return sorted({int(part) for name in moved for part in name.split(".") if part.isdigit()})


def test_an_easy_task_gets_the_model_that_it_would_have_had(run, tmp_path):
    easy = write_labelled(tmp_path / "easy.csv", lambda topic, _: topic)
    free, fixed = run(*FES, easy, MORE), run(*FES, easy, out="fixed")
    assert free["deepening"]["accuracy"] > 0.7 and not free["deepening"]["needed"]
    assert (free["model_sha256"], fixed["deepening"]) == (fixed["model_sha256"], None)


def test_a_hard_task_has_every_layer_tuned_through_a_resume_and_in_a_later_run(
    run, hard, tmp_path, monkeypatch
):
    whole = run(*FES, hard, MORE, out="whole")
    # Had the head seen each label, it would get most of them right.
    assert whole["deepening"]["accuracy"] < 0.55 and whole["deepening"]["done"] and whole["masked"]
    assert tuned_layers(tmp_path / "whole") == [0, 1, 2]
    assert [line["stage"] for line in lines_of(tmp_path / "whole")][:3] == ["opening", "gold", "gold"]

    def save_then_stop(self, folder, line=None, save=Checkpoint.save):
        save(self, folder, line)
        if line and line["stage"] == "gold":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_then_stop)
        run(*FES, hard, MORE)
    assert fewfed.load(tmp_path / "run").predict([{"text": "fig"}])[0]["prediction"] in TOPICS
    assert run(*FES, hard, MORE, resume=True)["model_sha256"] == whole["model_sha256"]

    run(*FES, MORE, "round.gold_rounds=0", "rounds=0", out="later", start_from=tmp_path / "whole")
    assert (
        load_model(tmp_path / "later")[1]["weights"] == load_model(tmp_path / "whole")[1]["weights"]
    ).all()


def needed_bytes(recipe, layers):
    encoder = build_encoder(find_model(recipe.model), recipe.task, Tune(rule="plan", layers=layers))
    return encoder.worker_bytes(recipe.update.batch)


def test_it_deepens_only_as_far_as_the_budget_allows(recipe):
    recipe = read_recipe(recipe, [*FES, MORE, "update.batch=16"])
    for layers, most in {1: 1, 2: 2, 3: "all"}.items():
        budget = recipe.budget.model_copy(update={"memory_bytes": needed_bytes(recipe, layers)})
        assert within_budget(recipe.changed(budget=budget), find_model(recipe.model)).tune.most_layers == most


def test_a_board_with_too_little_memory_keeps_the_plan_and_the_summary_says_so(
    cli, recipe, hard, tmp_path, monkeypatch
):
    room = needed_bytes(read_recipe(recipe, FES), 1) + FLOWER_BYTES
    monkeypatch.setitem(BOARDS, "pi5", BOARDS["pi5"].__class__(1e12, 1, 1, room, 1e12))
    monkeypatch.setattr("fewfed.client.device.Device._require_room", lambda *_: None)
    settings = [*FES, hard, MORE, "split.board=pi5", "round.gold_rounds=1", "rounds=0"]
    options = [word for each in settings for word in ("--set", each)]
    _, out, _ = cli("run", recipe, "--out", tmp_path / "run", "--engine", "inline", *options)
    assert "too little memory" in " ".join(out.split()) and tuned_layers(tmp_path / "run") == [2]
    assert json.loads((tmp_path / "run/summary.json").read_text())["deepening"]["needed"]


def test_a_method_with_no_opening_refuses_the_key():
    table = {"task": {"template": "{text} {mask}"}}
    with pytest.raises(fewfed.InputError, match="never changes its layers"):
        build_recipe(table, ["method=fedavg", MORE])
