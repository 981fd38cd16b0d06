"""Every pair of the five choices' values runs, or is refused with its reason when the recipe is read."""

import random
import tomllib
from itertools import combinations

import pytest
from helpers import lines_of

import fewfed
from fewfed import InputError
from fewfed.common.recipe.reading import build_recipe
from fewfed.common.rules import built_in
from fewfed.deploy.workflows.run import launch

pytestmark = pytest.mark.slow

CHOICES = {
    "keep.rule": built_in("keep"),
    "label.rule": built_in("label"),
    "tune.rule": ["all", "bias", "plan", "lora", "head"],
    "update.loss": built_in("loss"),
    "update.delta": ["last", "posterior"],
    "merge.rule": built_in("merge"),
    "merge.weights": ["count", "uniform", "status"],
    "merge.optimiser": ["sgd", "adam", "adagrad"],
}
# What each kind of round needs so as to allow as many mixes as it can.
ROUNDS = [
    ["method=fedavg"],
    ["method=fedfsl-bias"],
    ["method=semifl"],
    ["method=reservoir", "stream.capacity=6"],
    [
        "method=combined",
        "levels.depths=[3, 2]",
        "stream.capacity=6",
        "stages=['levels']",
        "keep.gradient=estimate",
    ],
]
SMALL = [
    "rounds=2",
    "round.gold_rounds=1",
    "split.rows=20",
    "split.labels=12",
    "keep.minimum=3",
    "label.threshold=0.34",
    "data.test_rows=1",
    "cache.keep=false",
]
SMALL += [
    "update={epochs=2, gold_epochs=2, batch=12, schedule='constant', burn_in_rounds=0}",
    "merge.momentum=0",
]


def test_all_pairs(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, chance = tomllib.loads(recipe.read_text()), random.Random(0)
    values = [f"{key}={value}" for key, own in CHOICES.items() for value in own]
    pairs = [pair for pair in combinations(values, 2) if len({each.partition("=")[0] for each in pair}) == 2]

    def read(settings):
        try:
            return build_recipe(table, [*SMALL, *settings])
        except InputError as error:
            assert str(error).startswith("In the recipe: ") and "; " in str(error)  # a reason, then a remedy

    covered, refused, runs = set(), [], 0
    for pair in pairs:
        if pair in covered:
            continue
        helps = [
            [],
            ["label.rule=fixed-threshold"],
            ["task.prompt=false"],
            ["label.rule=fixed-threshold", "task.prompt=false"],
        ]
        bases = [base + more for more in helps for base in chance.sample(ROUNDS, len(ROUNDS))]
        if (base := next((base for base in bases if read([*base, *pair])), None)) is None:
            refused.append(pair)
            continue
        mix = list(pair)
        for key in [
            key for key in CHOICES if not any(each.startswith(key) for each in pair)
        ]:  # as many new pairs as fit
            options = sorted(
                (each for each in values if each.startswith(key)),
                key=lambda each: sum(bool({(each, other), (other, each)} & covered) for other in mix),
            )
            mix += next(([each] for each in options if read([*base, *mix, each])), [])
        runs += 1
        launch(read(base + mix), tmp_path / str(runs), "inline", resume=False)
        lines = lines_of(tmp_path / str(runs))
        assert not [each for line in lines for each in line["devices"] if each["excluded"]], base + mix
        assert any(0 < (line["loss"] or 0) < 100 for line in lines), base + mix
        [answer] = fewfed.load(tmp_path / str(runs)).predict([{"text": "cat"}])
        assert 1 / 3 < answer["confidence"] <= 1, base + mix  # an untrained head gives a third
        covered |= set(combinations(sorted(mix, key=values.index), 2))
    assert len(covered) + len(refused) == len(pairs) > 500 and len(refused) < len(pairs) / 10


def test_an_unknown_rule_suggests_a_known_one(recipe):
    with pytest.raises(InputError, match=r"no rule 'medain'. Did you mean 'median'\?$"):
        build_recipe(tomllib.loads(recipe.read_text()), ["merge.rule=medain"])
