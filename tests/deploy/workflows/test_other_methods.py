"""What `init` writes stays good under `--set method=...`."""

import pytest
from helpers import write_number_project

import fewfed
from fewfed.common.recipe.reading import LIGHT_MODEL, read_recipe
from fewfed.deploy.simulation.tiny import write_texts
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.deploy.workflows.init import write_recipe


def written(source, **options):
    write_recipe([str(source)], out := source.with_suffix(".toml"), None, "utf-8", on_fleet=False, **options)
    return out


@pytest.mark.parametrize(("size", "model"), [("small", LIGHT_MODEL), ("best", "FacebookAI/roberta-base")])
def test_text_moves_to_one_model_on_torch(tmp_path, size, model):
    path = written(write_texts(tmp_path / "texts.csv", 30), size=size)
    for method in ("fedavg", "fes", "fl2", "ode", "life"):
        recipe = load_dataset(read_recipe(path, [f"method={method}"])).recipe
        assert (recipe.models, recipe.backends) == ([model], ["torch"])
    assert set(read_recipe(path, ["method=fedavg", "rounds=0"]).backends) == {"onnx"}


@pytest.mark.parametrize(("length", "model"), [(1, "mlp"), (16, "cnn1d")])
def test_numbers_move_to_a_network(tmp_path, length, model):
    write_number_project(tmp_path, length)
    path, overrides = written(tmp_path / "train.jsonl"), ["method=fedavg", "rounds=1"]
    fewfed.run(path, tmp_path / "run", engine="inline", overrides=overrides, quiet=True)
    assert read_recipe(tmp_path / "run" / "recipe.toml").model == model
