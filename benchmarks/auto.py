"""The default method: accuracy, safety, independence of the split, cost, and SetFit on the same labels.

python -m benchmarks.auto [--data FOLDER] [--table NAME]...
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import torch

import fewfed
from benchmarks.frame import Bench, main, percent, print_table
from benchmarks.sets import folder_of
from fewfed.common.backends.torch.text.classifier import TextClassifier
from fewfed.common.models.features import Features
from fewfed.common.models.source import find_model
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.server.run.folder import RunFolder

TASKS = ["agnews", "sst2_sentences", "yahoo", "yelp_full", "mnli"]


def setting(bench: Bench) -> list[str]:
    test = [] if bench.paper_scale else ["data.test_rows=500"]
    return ["method=auto", "split.rows=2000", "split.devices=10", "split.labels=64", *test]


def _row(name: str, summaries: list[dict]) -> list[str]:
    def pair(prefix: str) -> str:
        mean_f1 = percent(summaries, prefix + "macro_f1").split(" ")[0]
        return f"{percent(summaries, prefix + 'accuracy')} / {mean_f1}"

    intervals = [(*each["estimated_accuracy_interval"], each["accuracy"]) for each in summaries]
    covered = sum(low <= accuracy <= high for low, high, accuracy in intervals)
    kept = sum(bool(each["tuning_kept"]) for each in summaries)
    counts = [f"{count} of {len(summaries)}" for count in (covered, kept)]
    return [
        name,
        pair("zero_shot_"),
        pair("gold_only_"),
        pair(""),
        percent(summaries, "calibration_error"),
        *counts,
    ]


def _print_rows(rows: list[list[str]]) -> None:
    scores = [f"{name}: accuracy / F1" for name in ("Zero-shot", "Gold only", "`auto`")]
    print_table(["", *scores, "Calibration error", "Interval covers", "Tuning kept"], rows)


def accuracy(bench: Bench) -> None:
    rows = [
        _row(f"`{task}`", bench.over_seeds(f"auto/{task}", task, setting(bench), usual=3)) for task in TASKS
    ]
    at_server = bench.over_seeds(
        "auto/at-server", "agnews", [*setting(bench), "split.labels_at=server"], usual=3
    )
    _print_rows([*rows, _row("`agnews`, labels at the server", at_server)])


def imbalance(bench: Bench) -> None:
    """The first class in alphabetical order makes up 90% of the train and test rows."""
    rows = []
    for task in TASKS[:2]:
        files = []
        for part in ("train", "test"):
            table = pyarrow.parquet.read_table(folder_of(task, bench.data) / f"{part}.parquet")
            labels = np.array(table["label"].to_pylist())
            common = labels == min(labels)
            rare = np.random.default_rng(0).permutation(np.flatnonzero(~common))[: common.sum() // 9]
            path = bench.out / "auto" / f"{task}-imbalanced-{part}.parquet"
            path.parent.mkdir(parents=True, exist_ok=True)
            pyarrow.parquet.write_table(table.take(np.sort([*np.flatnonzero(common), *rare])), path)
            files.append(f"data.{part}={path}")
        summaries = bench.over_seeds(f"auto/{task}-imbalanced", task, [*setting(bench), *files], usual=3)
        rows.append(_row(f"`{task}`, one class at 90%", summaries))
    _print_rows(rows)


def federation(bench: Bench) -> None:
    """`moments` on 1 device and on 50 skewed ones, each from an empty cache; and its cost on the one."""
    base = [*setting(bench), "method=moments", "threads=1"]
    fleets = {
        "one": ["split.devices=1"],
        "fifty": ["split.devices=50", "split.class_skew=0.1", "split.label_skew=0.1"],
    }
    dataset, answers, rows = load_dataset(bench.recipe("agnews", [*base, *fleets["one"]])), [], []
    recipe, [examples] = dataset.recipe, dataset.shares.values()
    test = [dict(zip(recipe.task.columns, example.inputs, strict=True)) for example in dataset.test]

    torch.set_num_threads(1)
    classifier = TextClassifier(find_model(recipe.model), recipe.task, recipe.tune)
    tenth = [example.inputs for example in examples[::10]]
    began = time.process_time()
    list(Features(classifier, tenth, recipe.precision).outputs())
    pass_s = (time.process_time() - began) * len(examples) / len(tenth)

    for name, fleet in fleets.items():
        summary = bench.run(f"moments/{name}", "agnews", [*base, *fleet, "data.test_rows=1"], cold=True)
        folder = RunFolder(bench.out / "moments" / name)
        answers.append([row["prediction"] for row in fewfed.load(folder.path).predict(test)])
        uploads: dict[str, int] = {}
        for record in (record for line in folder.read_rounds() for record in line["devices"]):
            sent = sum(cost.get("bytes_up", 0) for cost in record["phases"].values())
            uploads[record["name"]] = uploads.get(record["name"], 0) + sent
        cost = [
            f"{summary['device_cpu_s'] / pass_s:.2f}",
            summary["rounds"] + 1,
            f"{max(uploads.values()) / 1e6:.2f}",
        ]
        rows.append([len(uploads), f"{np.mean(np.equal(answers[0], answers[-1])):.1%}", *cost])
    print_table(["Devices", "Agreement", "CPU, in scoring passes", "Exchanges", "Largest upload, MB"], rows)


def setfit(bench: Bench) -> None:
    """SetFit with all 64 labels in one place, in its own environment, beside `auto` from a cold cache."""
    environment, rows = bench.out / "setfit-environment", []
    python, script = environment / "bin" / "python", Path(__file__).with_name("setfit_baseline.py")
    if not (environment / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        packages = [f"torch=={torch.__version__}", "setfit", "transformers<5"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *packages], check=True)
        (environment / "ready").touch()
    for task in TASKS if bench.paper_scale else TASKS[:2]:
        ours = bench.run(f"auto/{task}-cold", task, [*setting(bench), "threads=1"], cold=True)
        dataset, result = (
            load_dataset(bench.recipe(task, setting(bench))),
            bench.out / "auto" / f"setfit-{task}.json",
        )
        if not result.exists():
            gold = [example for share in dataset.shares.values() for example in share if example.label]
            parts = {"train": gold, "test": dataset.test}
            given = {
                name: [[" ".join(each.inputs), each.label] for each in part] for name, part in parts.items()
            }
            subprocess.run(
                [python, script, result], input=json.dumps(given), text=True, check=True, stdout=sys.stderr
            )
        theirs = json.loads(result.read_text())
        rows.append(
            [
                f"`{task}`",
                percent([theirs], "accuracy"),
                f"{theirs['cpu_s']:.0f}",
                percent([ours], "accuracy"),
                f"{ours['device_cpu_s']:.0f}",
            ]
        )
    print_table(["", "SetFit", "Its CPU, s", "`auto`", "Its device CPU, s"], rows)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (accuracy, imbalance, federation, setfit)})
