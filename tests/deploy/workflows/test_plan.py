import re
import tomllib

import numpy as np
import pytest
from helpers import classifier_of, lines_of

import fewfed
from fewfed.common.models.saved import load_model
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.training import plan_text
from fewfed.deploy.workflows.plan import Candidate, plan, search

pytestmark = pytest.mark.slow


def proxy(accuracy, fits=lambda layers, full: True):
    def attempt(layers, full):
        if not fits(layers, full):
            return Candidate(layers, full, 999)
        return Candidate(layers, full, 1, accuracy(layers, full), layers + 10 * full, 1)

    return attempt


def test_the_search_freezes_all_that_it_can():
    found = search(24, proxy(lambda layers, full: 0.9 - 0.02 * max(0, 8 - layers) - 0.05 * (full == 0)))
    assert (found.chosen.layers, found.chosen.full_layers) == (8, 1)
    assert len(found.tried) <= 10


def test_the_search_keeps_to_the_boards_memory():
    chosen = search(
        12, proxy(lambda layers, full: 0.05 * (layers + full), lambda layers, full: layers + 4 * full <= 6)
    ).chosen
    assert (chosen.layers, chosen.full_layers) == (6, 0)
    with pytest.raises(fewfed.InputError, match="would work is 999"):
        search(12, proxy(max, lambda *_: False))


def test_a_plan_is_printed_as_recipe_keys(recipe, tmp_path):
    found = plan(read_recipe(recipe, ["rounds=1"]), tmp_path / "plans")
    keys = {"rule": "plan", "layers": found.chosen.layers, "full_layers": found.chosen.full_layers}
    assert tomllib.loads(plan_text(found)) == {"tune": keys}
    assert len(list((tmp_path / "plans").iterdir())) == len(found.tried) >= 3


def test_a_plan_leaves_frozen_tensors_bit_identical(run, tmp_path):
    run("tune.rule=plan", "tune.full_layers=1")
    trained = load_model(tmp_path / "run")[0].model.state_dict()
    pretrained = classifier_of(tmp_path / "tiny-model").model.state_dict()
    moved = {name for name in trained if not np.array_equal(trained[name].cpu(), pretrained[name].cpu())}
    kinds = {(name.split(".")[3], name.split(".")[-1]) for name in moved if name.startswith("roberta")}
    assert kinds == {("1", "bias"), ("2", "bias"), ("2", "weight")}


def test_the_smallest_budget_that_is_named_works(run, tmp_path):
    settings = ["method=fes", "rounds=0", "round.gold_rounds=1", "tune.layers=3", "tune.full_layers=1"]
    with pytest.raises(fewfed.InputError, match="smallest budget that would work") as refusal:
        run(*settings, "budget.memory_bytes=1e8")
    smallest = int(re.search(r"would work is (\d+)", str(refusal.value))[1])
    with pytest.raises(fewfed.InputError):
        run(*settings, f"budget.memory_bytes={smallest - 1}")
    run(*settings, f"budget.memory_bytes={smallest}")
    tune = read_recipe(tmp_path / "run" / "recipe.toml").tune
    assert (tune.layers, tune.full_layers) == (1, 0)


@pytest.mark.parametrize(("budget", "key"), [("energy_j", "energy_j"), ("time_s", "modelled_s")])
def test_a_spent_budget_ends_the_run(run, tmp_path, budget, key):
    run("rounds=4", "split.board=pi5", out="whole")
    limit = sum(line[key] for line in lines_of(tmp_path / "whole")[:3]) * 1.01
    summary = run("rounds=9", "split.board=pi5", f"budget.{budget}={limit}")
    assert (summary["rounds"], summary["stopped_by"]) == (3, f"{budget.split('_')[0]} budget")
    assert summary[key] <= limit
