"""FeS tunes more layers where held-out labels ask for it, and nowhere else."""

import pytest
from helpers import lines_of, write_rows

import fewfed
from fewfed.common.boards import BOARDS, FLOWER_BYTES
from fewfed.common.models.saved import build_encoder, load_model
from fewfed.common.models.source import find_model
from fewfed.common.recipe.reading import build_recipe, read_recipe
from fewfed.common.recipe.schema import Tune
from fewfed.common.seeds import generator
from fewfed.deploy.simulation.tiny import TOPICS
from fewfed.deploy.workflows.constraints import within_budget
from fewfed.deploy.workflows.earlier import continuing
from fewfed.server.run.checkpoint import Checkpoint

FES = ["method=fes", "tune.layers=1", "split.rows=30", "split.labels=21", "split.devices=3", "rounds=0"]
FES += ["round.gold_rounds=2", "update.gold_epochs=1", "update.batch=12", "data.test_rows=4"]
NO_CLOSING = 'stages=["opening", "gold", "pseudo"]'
MORE = "tune.most_layers=all"
PROMPTED = {"method": "fes", "task": {"template": "{text} {mask}"}}


def write_labelled(path, label_of):
    random, rows = generator("deepening"), [["text", "label"]]
    for topic in list(TOPICS) * 10:
        rows.append([" ".join(random.choice(TOPICS[topic], 12)), label_of(topic, random)])
    return f"data.train={write_rows(path, rows)}"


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
    easy = [*FES, NO_CLOSING, write_labelled(tmp_path / "easy.csv", lambda topic, _: topic)]
    free, fixed = run(*easy, MORE), run(*easy, out="fixed")
    assert free["deepening"]["accuracy"] > 0.7 and not free["deepening"]["needed"]
    assert (free["model_sha256"], fixed["deepening"]) == (fixed["model_sha256"], None)


def test_a_hard_task_has_every_layer_tuned_through_a_resume_and_in_a_later_run(
    run, hard, tmp_path, monkeypatch
):
    settings = [*FES, NO_CLOSING, hard, MORE, "rounds=1"]
    whole = run(*settings, out="whole")
    # Had the head seen each label, it would get most of them right.
    assert whole["deepening"]["accuracy"] < 0.55 and whole["deepening"]["done"] and whole["masked"]
    assert tuned_layers(tmp_path / "whole") == [0, 1, 2]
    assert [line["stage"] for line in lines_of(tmp_path / "whole")] == ["opening", "gold", "gold", "pseudo"]

    def save_then_stop(self, folder, line=None, save=Checkpoint.save):
        save(self, folder, line)
        if line and line["stage"] == "gold":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_then_stop)
        run(*settings)
    assert fewfed.load(tmp_path / "run").predict([{"text": "fig"}])[0]["prediction"] in TOPICS
    assert run(*settings, resume=True)["model_sha256"] == whole["model_sha256"]

    run(*FES, NO_CLOSING, MORE, "round.gold_rounds=0", out="later", start_from=tmp_path / "whole")
    later, earlier = (load_model(tmp_path / name)[1]["weights"] for name in ("later", "whole"))
    assert (later == earlier).all()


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
    settings = [*FES, NO_CLOSING, hard, MORE, "split.board=pi5", "round.gold_rounds=1"]
    options = [word for each in settings for word in ("--set", each)]
    _, out, _ = cli("run", recipe, "--out", tmp_path / "run", "--engine", "inline", *options)
    assert "too little memory" in " ".join(out.split()) and tuned_layers(tmp_path / "run") == [2]


@pytest.mark.parametrize(
    ("setting", "most"),
    [
        ("tune.full_layers=1", "all"),
        ("tune.layers=4", None),
        ("tune.rule=lora", None),
        ('stages=["gold", "pseudo", "closing"]', None),
    ],
)
def test_the_preset_deepens_unless_the_recipe_has_its_own_plan(setting, most):
    assert build_recipe(PROMPTED, [setting]).tune.most_layers == most


def test_a_run_that_began_with_fixed_layers_resumes_with_them():
    began = build_recipe(PROMPTED, ["tune.layers=4"])
    assert continuing(build_recipe(PROMPTED), began, None) == began


def test_a_method_with_no_opening_refuses_the_key():
    with pytest.raises(fewfed.InputError, match="never changes its layers"):
        build_recipe(PROMPTED, ["method=fedavg", MORE])
