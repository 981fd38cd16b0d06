import numpy as np
import pytest
from helpers import read_rows, write_rows

from fewfed.deploy.workflows.chance import confusion_guesses


@pytest.mark.parametrize(
    ("confusion", "expected"),
    [
        ([[900, 0], [100, 0]], True),
        ([[880, 20], [60, 40]], False),
        ([[18, 12], [13, 17]], True),
        ([[21, 9], [9, 21]], False),
        ([[2, 0], [0, 2]], False),
        ([[50, 0], [0, 0]], True),
    ],
)
def test_what_counts_as_guessing(confusion, expected):
    assert confusion_guesses(np.pad(confusion, (0, 1))) == expected


@pytest.mark.parametrize(
    ("method", "tested", "evidence"),
    [
        ("fedavg", True, "60 test rows"),
        ("fedavg", False, "labelled rows"),
        ("moments", False, "cross-validation"),
        ("life", False, "level 1 cannot be told from guessing by cross-validation"),
    ],
)
def test_a_run_that_ends_at_chance_says_so(cli, recipe, tmp_path, method, tested, evidence):
    rows = read_rows(tmp_path / "train.csv")
    shuffled = zip(rows, np.random.default_rng(0).permutation(rows), strict=True)
    write_rows(tmp_path / "train.csv", [["text", "label"], *([own[0], other[1]] for own, other in shuffled)])
    recipe.write_text(recipe.read_text().replace('test = "test.csv"' * (not tested), ""))
    settings = [
        f"method={method}",
        "rounds=1",
        "split.labels=120",
        "update={rate=1e-6, batch=60}",
        "task.prompt=false",
        *(["levels.depths=[2, 1]", "split.devices=2", "rounds=0"] if method == "life" else []),
    ]
    options = [word for each in settings for word in ("--set", each)]
    status, _, errors = cli("run", recipe, "--out", tmp_path / "run", "--engine", "inline", *options)
    assert status == 0 and "cannot be told from guessing" in errors and evidence in errors
