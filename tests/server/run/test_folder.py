"""A run folder is private, its files are verified, and no command replaces a file of the user's."""

import shutil

import pytest
from helpers import DAMAGES, read_rows, write_rows

import fewfed
from fewfed.deploy.cli.results import scores_text
from fewfed.deploy.simulation.tiny import write_project
from fewfed.deploy.workflows.adapt import adapt
from fewfed.deploy.workflows.evaluate import on_file
from fewfed.server.report.page import write_report
from fewfed.server.run.checkpoint import Checkpoint

SETTINGS = ["method=fedfsl-bias", "rounds=2", "round.gold_rounds=1", "split.rows=40", "split.labels=12"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A finished run, and the same one cut off after its first round with pseudo labels."""
    root = tmp_path_factory.mktemp("runs")
    recipe, save = write_project(root), Checkpoint.save

    def cut(checkpoint, folder, line=None):
        if line and line["round"] == 3:
            raise KeyboardInterrupt
        save(checkpoint, folder, line)

    summary = fewfed.run(recipe, root / "whole", engine="inline", overrides=SETTINGS, quiet=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", cut)
        fewfed.run(recipe, root / "cut", engine="inline", overrides=SETTINGS, quiet=True)
    return root, summary["model_sha256"]


def right_or_named(action, right, path):
    try:
        assert action() == right
    except fewfed.InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "pattern",
    [
        "recipe.toml",
        "rounds.jsonl",
        "checkpoint/state.safetensors",
        "checkpoint/work/job.json",
        "checkpoint/work/devices/device-1/examples.db",
        "checkpoint/work/devices/device-1/snapshots/*",
        "checkpoint/work/devices/device-1/cache/*.db",
        "checkpoint/work/cache/*.db",
        "model/*",
    ],
)
def test_a_damaged_run_resumes_to_the_same_model_or_names_the_file(runs, tmp_path, pattern, damage):
    root, model = runs
    run = shutil.copytree(root / "cut", tmp_path / "run")
    first, *_ = paths = list(run.glob(pattern))
    for path in paths:
        DAMAGES[damage](path)
    right_or_named(
        lambda: fewfed.run(run / "recipe.toml", run, engine="inline", resume=True, quiet=True)[
            "model_sha256"
        ],
        model,
        first.parent if "*" in pattern else first,
    )


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "name",
    ["recipe.toml", "rounds.jsonl", "summary.json", "fitted.safetensors", "model/trained.safetensors"],
)
def test_a_damaged_finished_run_gives_the_same_answers_or_names_the_file(runs, tmp_path, name, damage):
    root, _ = runs
    run = shutil.copytree(root / "whole", tmp_path / "run")

    def report():
        write_report([run], tmp_path / "page.html")
        return (tmp_path / "page.html").read_text()

    actions = [report, lambda: on_file(run, str(root / "train.csv"), "utf-8")]
    before = [action() for action in actions]
    DAMAGES[damage](run / name)
    for action, right in zip(actions, before, strict=True):
        right_or_named(action, right, run / name)


def test_resuming_a_finished_run_names_its_damaged_model(runs, tmp_path):
    run = shutil.copytree(runs[0] / "whole", tmp_path / "run")
    DAMAGES["cut"](run / "model/trained.safetensors")
    with pytest.raises(fewfed.InputError, match=r"trained\.safetensors is damaged"):
        fewfed.run(run / "recipe.toml", run, engine="inline", resume=True, quiet=True)


def test_the_remedy_for_a_damaged_list_of_fitted_rows_works(runs, tmp_path):
    run, rows = shutil.copytree(runs[0] / "whole", tmp_path / "run"), str(runs[0] / "test.csv")
    DAMAGES["cut"](run / "fitted.safetensors")
    with pytest.raises(fewfed.InputError, match="or delete it"):
        on_file(run, rows, "utf-8")
    (run / "fitted.safetensors").unlink()
    assert on_file(run, rows, "utf-8").scores.rows == 60


def test_only_its_owner_can_enter_a_run_or_a_personal_model(runs, tmp_path):
    root, _ = runs
    adapt(root / "whole", str(root / "test.csv"), tmp_path / "mine", "utf-8")
    assert {path.stat().st_mode & 0o777 for path in (root / "whole", root / "cut", tmp_path / "mine")} == {
        0o700
    }


def test_evaluate_scores_fitted_rows_apart(run, recipe, tmp_path):
    rows = read_rows(tmp_path / "train.csv")
    write_rows(
        tmp_path / "train.csv", [["text", "label"], *rows[:24], *([text, ""] for text, _ in rows[24:])]
    )
    run("method=moments")
    run("rounds=0", "split.labels=0", out="later", start_from=tmp_path / "run")
    for name in ("run", "later"):
        scores = on_file(
            tmp_path / name, str(write_rows(tmp_path / "a.csv", [["text", "label"], *rows])), "utf-8"
        )
        assert (scores.scores.rows, scores.fitted.rows) == (96, 24)
    assert "Left out, since the model has fitted them" in scores_text(scores)
    assert "fitted every one" in scores_text(on_file(tmp_path / "run", str(tmp_path / "train.csv"), "utf-8"))


def test_no_command_replaces_a_file_that_is_not_its_own_output(runs, cli, tmp_path):
    root, _ = runs
    labels, output = shutil.copy(root / "train.csv", tmp_path / "labels.html"), tmp_path / "out.csv"
    predict = ["predict", root / "whole", "--input", root / "test.csv", "--output"]
    suggest = ["suggest", root / "whole", "--input", root / "test.csv", "--count", 1, "--output"]
    for command in (predict, suggest, ["report", root / "whole", "--output"]):
        status, _, error = cli(*command, labels)
        assert status == 2 and "--overwrite" in error
    assert labels.read_bytes() == (root / "train.csv").read_bytes()
    assert [cli(*predict, output)[0] for _ in range(2)] == [0, 0]
    output.write_text(output.read_text().replace("confidence", "confidence,mine"))
    assert [cli(*predict, output, *told)[0] for told in ([], ["--overwrite"])] == [2, 0]
    assert [cli("report", root / "whole")[0] for _ in range(2)] == [0, 0]
