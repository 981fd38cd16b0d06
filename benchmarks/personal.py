"""Personal models, and choosing what to label.

python -m benchmarks.personal [--data FOLDER] [--table NAME]...
"""

from dataclasses import replace

from benchmarks.frame import RATES, TUNING_SEED, Bench, main, named, percent, plot, print_table, tuned
from benchmarks.synthetic import write_tasks
from fewfed.common.errors import RunError
from fewfed.deploy.workflows.adapt import unseen_owners
from fewfed.deploy.workflows.dataset import load_dataset

_CLIENT = {"update.rate": (RATES, 0.03)}
_TUNING = {"personal.rate": (RATES, 0.003)}
# Each method's settings, then the keys to tune: of training, and of adapting.
METHODS = {
    "FedAvg, then fine-tuning": (["method=fedavg"], _CLIENT, _TUNING),
    "`reptile`": (["method=reptile"], _CLIENT, _TUNING),
    "`maml`": (["method=maml"], _CLIENT | {"update.inner_rate": (RATES, 0.1)}, {}),
    "`maml`, first order": (
        ["method=maml", "update.second_order=false"],
        _CLIENT | {"update.inner_rate": (RATES, 0.1)},
        {},
    ),
    "`protonet`": (["method=protonet"], _CLIENT, {}),
}
_ALONE = ["method=fedavg", "rounds=0"], {}, _TUNING | {"personal.epochs": ([3, 10, 30, 100], 30)}
_BASE = ["rounds=30", "round.devices=4", "personal.shots=5"]


def _unseen(bench: Bench, task: str, training: list[str], adapting: list[str]) -> dict:
    """One run serves every way of adapting it."""
    name = named(f"personal/{task}", training)
    try:
        figures = bench.run(name, task, training)["unseen_owners"]
        if not adapting:
            return figures
        dataset = load_dataset(bench.recipe(task, [*training, *adapting]))
        return unseen_owners(bench.out / name, dataset.recipe, dataset.unseen)
    except RunError:
        return {"accuracy": 0, "personal_accuracy": 0}


def _tuned(
    bench: Bench, task: str, base: list[str], of_training: dict, of_adapting: dict
) -> tuple[list[str], list[str]]:
    def score(training: list[str], adapting: list[str]) -> float:
        return _unseen(bench, task, [*base, *training, f"seed={TUNING_SEED}"], adapting)["personal_accuracy"]

    training = tuned(lambda settings: score(settings, []), of_training)
    return training, tuned(lambda settings: score(training, settings), of_adapting)


def _on_activity(bench: Bench, method: list[str], *knobs: dict) -> list[str]:
    training, adapting = _tuned(bench.tuning("uci_har"), "uci_har", [*_BASE, *method], *knobs)
    runs = [
        _unseen(bench, "uci_har", [*_BASE, *method, *training, f"seed={seed}"], adapting)
        for seed in bench.seeds(3)
    ]
    return [percent(runs, "accuracy"), percent(runs, "personal_accuracy"), " ".join(training + adapting)]


def activity(bench: Bench) -> None:
    """The nine users of the test file, whole and in time order."""
    bench = bench.cut("uci_har", 2000, 3000)
    rows = [
        [name, *_on_activity(bench, *each)] for name, each in ({"Training alone": _ALONE} | METHODS).items()
    ]
    print_table(["", "Unadapted", "Personal", "Tuned"], rows)


def defaults(bench: Bench) -> None:
    """The same users, with no rate tuned. `adapt` drops a model that the owner's labels speak against."""
    bench, rows = bench.cut("uci_har", 2000, 3000), []
    for name, settings in {
        "`cnn1d` under `fedavg`": ["method=fedavg", *_BASE],
        "`summary`, 64 labels": ["model=summary", "split.labels=64", "personal.shots=5"],
    }.items():
        runs = [_unseen(bench, "uci_har", [*settings, f"seed={seed}"], []) for seed in bench.seeds(3)]
        rows.append(
            [name, *(percent(runs, key) for key in ("accuracy", "kept_accuracy", "personal_accuracy"))]
        )
    print_table(["", "Unadapted", "As `adapt` decides", "Always adapted"], rows)


def tasks(bench: Bench) -> None:
    """Each method is tuned once, on another family of 64 tasks. With equal tasks, Reptile is FedAvg."""

    def family(seed: int, owners: int, rows: int) -> tuple[Bench, list[str]]:
        data = write_tasks(bench.out / "tasks-data" / f"{seed}-{owners}-{rows}", seed, owners, rows)
        return replace(bench, data=data), [
            *_BASE,
            "rounds=60",
            f"split.devices={owners}",
            f"split.rows={owners * rows}",
        ]

    def error(method: list[str], keys: tuple[list[str], list[str]], owners: int, rows: int) -> float:
        on, base = family(0, owners, rows)
        return 100 * (1 - _unseen(on, "tasks", [*base, *method, *keys[0]], keys[1])["personal_accuracy"])

    by_tasks, by_rows = {}, {}
    for name in ("reptile", "maml", "protonet"):
        (method, *knobs), (on, base) = METHODS[f"`{name}`"], family(TUNING_SEED, 64, 32)
        keys = _tuned(on, "tasks", [*base, *method], *knobs)
        by_tasks[name] = {count: error(method, keys, count, 32) for count in (4, 16, 64, 256)}
        by_rows[name] = {count: error(method, keys, 64, count) for count in (8, 32, 128)}
    panels = {
        ("tasks, of 32 examples", "error, %"): by_tasks,
        ("examples in each of 64 tasks", "error, %"): by_rows,
    }
    for (across, _), lines in panels.items():
        header = [across, *next(iter(lines.values()))]
        print_table(
            header, [[name, *(f"{each:.1f}" for each in line.values())] for name, line in lines.items()]
        )
    plot(bench.out / "meta-learning.png", panels)


def suggestions(bench: Bench) -> None:
    """Each seed draws its own 2,000 rows."""
    budgets = (16, 32, 64)
    for task in ("agnews", "yahoo"):
        on, rows = bench.cut(task, 2500, 1000), []
        for pick in ("random", "centres", "entropy"):
            base = ["method=moments", "split.rows=2000", "split.devices=2", f"split.pick={pick}"]
            runs = [
                on.over_seeds(
                    f"suggest/{task}-{pick}-{count}", task, [*base, f"split.labels={count}"], usual=5
                )
                for count in budgets
            ]
            rows.append([f"`{pick}`", *(percent(each, "accuracy") for each in runs)])
        print_table([f"`{task}`", *(f"{count} labels" for count in budgets)], rows)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (activity, defaults, tasks, suggestions)})
