"""Retraining with `--from`, on `agnews`.

python -m benchmarks.second_month [--data FOLDER] [--table NAME]...
"""

from pathlib import Path

from benchmarks.frame import Bench, main, print_table
from benchmarks.sets import folder_of, rows_of, write_set
from fewfed.common.recipe.reading import build_recipe
from fewfed.common.seeds import generator
from fewfed.deploy.cli.display import Display
from fewfed.deploy.workflows.run import launch

_ROWS, _NEW_ROWS, _TEST_ROWS, _LABELS_A_CLASS = 1000, 100, 500, 16


def _rows(bench: Bench, seed: int) -> tuple[list[dict], list[dict]]:
    """Train rows, of which the first 16 of each class keep their label, and test rows."""
    train, test = (rows_of(folder_of("agnews", bench.data), part) for part in ("train", "test"))
    rows, left = (
        [dict(train[at]) for at in generator(seed, "month").permutation(len(train))[: _ROWS + _NEW_ROWS]],
        {},
    )
    for row in rows:
        row["truth"], left[row["label"]] = row["label"], left.get(row["label"], _LABELS_A_CLASS) - 1
        row["label"] = row["label"] if left[row["label"]] >= 0 else None
    return rows, [test[at] for at in generator("month").permutation(len(test))[:_TEST_ROWS]]


def _run(
    bench: Bench,
    name: str,
    method: str,
    rows: list[dict],
    test: list[dict],
    earlier: str | None = None,
    *,
    cold: bool,
) -> dict:
    folder, classes = bench.out / "second-month" / name, {row["truth"] for row in rows}
    write_set(folder, rows, [row for row in test if row["label"] in classes])
    known = bench.recipe("agnews", [], cold=cold)
    task = {
        "template": known.task.template,
        "labels": {key: words for key, words in known.task.labels.items() if key in classes},
    }
    files = {part: str(folder / f"{part}.parquet") for part in ("train", "test")}
    table = {
        "method": method,
        "task": task,
        "data": files,
        "split": {"devices": 10},
        "cache": known.cache.model_dump(exclude_none=True),
    }
    start: Path | None = folder.with_name(earlier) / "run" if earlier else None
    return launch(
        build_recipe(table, bench.overrides),
        folder / "run",
        "inline",
        resume=True,
        observer=Display(),
        earlier=start,
    )


def new_rows(bench: Bench) -> None:
    rows, test = _rows(bench, 0)
    runs = {
        "First run, 1,000 rows": _run(bench, "first", "moments", rows[:_ROWS], test, cold=True),
        "`--from` it, 1,100 rows": _run(bench, "again", "moments", rows, test, "first", cold=True),
        "Afresh, 1,100 rows": _run(bench, "afresh", "moments", rows, test, cold=True),
    }
    print_table(
        ["", "Accuracy", "Device CPU, s"],
        [[name, f"{100 * run['accuracy']:.1f}", f"{run['device_cpu_s']:.1f}"] for name, run in runs.items()],
    )


def new_class(bench: Bench) -> None:
    """The first run has no row of the fourth class."""
    rows, test = _rows(bench, 0)
    table = []
    for method in ("auto", "fedavg"):
        _run(
            bench,
            f"{method}-three",
            method,
            [row for row in rows if row["truth"] != "Sci/Tech"],
            test,
            cold=False,
        )
        added = _run(bench, f"{method}-added", method, rows, test, f"{method}-three", cold=False)
        always = _run(bench, f"{method}-four", method, rows, test, cold=False)
        table.append([f"`{method}`", *(f"{100 * run['accuracy']:.1f}" for run in (added, always))])
    print_table(["", "Added with 16 labels", "There from the start"], table)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (new_rows, new_class)})
