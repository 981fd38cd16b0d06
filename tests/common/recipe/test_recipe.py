import runpy

import pytest
from helpers import ROOT

from fewfed.common.errors import InputError
from fewfed.common.recipe.reading import presets, read_recipe, recipe_text

MINIMAL = '[task]\ntemplate = "{text} {mask}"\n[data]\ntrain = "a.csv"\n'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "recipe.toml").write_text(MINIMAL)
    return tmp_path / "recipe.toml"


def test_file_paths_follow_the_recipe_and_set_paths_the_working_directory(path, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    data = read_recipe(path, ["data.test=b c.csv", "data.server=hf:a/b"]).data
    assert (data.train, data.test, data.server) == (
        f"{tmp_path}/a.csv",
        f"{tmp_path}/elsewhere/b c.csv",
        "hf:a/b",
    )


def test_set_beats_the_file_which_beats_the_preset(path):
    path.write_text(f'method = "fedfsl"\nseed = 1\n{MINIMAL}[tune]\nlayers = 2\n')
    recipe = read_recipe(path, ["seed=2", 'task.labels."Sci/Tech"=["a", "b"]', "task.template={mask}: {x}"])
    assert (recipe.seed, recipe.tune.layers, recipe.tune.rule) == (2, 2, "all")
    assert (recipe.task.labels, recipe.task.columns) == ({"Sci/Tech": ["a", "b"]}, ["x"])


def test_a_presets_period_goes_with_its_stages(path):
    periods = [
        read_recipe(path, ["method=combined", *more]).stream.period
        for more in ([], ["stages=['levels']"], ["stages=['levels']", "stream.period=5"])
    ]
    assert periods == [12, None, 5]


@pytest.mark.parametrize("method", presets())
def test_a_resolved_recipe_reads_back_the_same(path, method):
    recipe = read_recipe(path, [f"method={method}"])
    path.write_text(recipe_text(recipe))
    assert read_recipe(path) == recipe


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("round.devcies=2", "Unknown key 'round.devcies'.*Did you mean 'round.devices'"),
        ("max_length=64", "Did you mean 'task.max_length'"),
        ("method=fedavgg", "Did you mean 'fedavg'"),
        ("rounds=-1", "rounds cannot be -1"),
        ("rounds=true", "rounds cannot be True"),
        ("tune.rule=biass", "tune.rule cannot be 'biass'.*'bias'"),
        ("tune=3", "should be a table"),
        ("task.template={text}", r"has no \{mask\}"),
        ("task.template={mask} {text} {mask}", r"has 2 \{mask\}"),
        ("task.template=a {mask}", "reads no column"),
        ("task.template=a {mask} {text", "unmatched brace"),
        ("task.template=a {mask} {label}", "would read the label column"),
        ("split.balanced=true", "set split.labels"),
        ("rounds", "has no value"),
    ],
)
def test_mistakes_are_named_with_their_remedy(path, override, message):
    with pytest.raises(InputError, match=message):
        read_recipe(path, [override])


@pytest.mark.parametrize(
    ("method", "key", "message"),
    [
        ("fedavg", "label.rule=top", "no stage that uses pseudo labels"),
        ("fes", "merge.weights=status", "learning status"),
        ("fedcon", "label.centred=true", "centring prepares"),
        ("auto", "stop.patience=2", "cannot be stopped"),
    ],
)
def test_a_mix_that_makes_no_sense_is_refused(path, method, key, message):
    with pytest.raises(InputError, match=message):
        read_recipe(path, [f"method={method}", key])


def test_a_resolved_recipe_cannot_be_given_another_methods_name(path):
    path.write_text(recipe_text(read_recipe(path)))
    with pytest.raises(InputError, match="only its name"):
        read_recipe(path, ["method=fes"])


def test_a_newer_format_is_refused(path):
    path.write_text(f"format = 99\n{MINIMAL}")
    with pytest.raises(InputError, match="Upgrade fewfed"):
        read_recipe(path)


def test_the_manual_has_every_key_and_preset():
    tables = runpy.run_path(str(ROOT / "docs" / "write_recipes.py"))["tables"]
    assert (ROOT / "docs" / "recipes.md").read_text().endswith(tables())
    methods = (ROOT / "docs" / "methods.md").read_text()
    assert [name for name in presets() if f"`{name}`" not in methods] == []
