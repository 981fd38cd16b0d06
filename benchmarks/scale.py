"""Throttling, slow devices and growth, on generated data.

python -m benchmarks.scale [--table NAME]...
"""

import json
import time
from pathlib import Path

from benchmarks.frame import Bench, main, print_table
from fewfed.common.boards import BOARDS
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.display import Display
from fewfed.deploy.simulation.tiny import write_model, write_project, write_texts
from fewfed.deploy.workflows.run import launch
from fewfed.server.run.folder import RunFolder

_BASE_SIZED = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_hidden_layers": 2,
    "initializer_range": 0.02,
}


def _run(
    bench: Bench, name: str, engine: str, rows: int, *settings: str, model: Path | None = None
) -> tuple[dict, list[dict]]:
    folder = bench.out / "scale" / name
    if not (folder / "recipe.toml").exists():
        write_project(folder, method="fedavg", **{"model": str(model)} if model else {})
        write_texts(folder / "train.csv", rows)
    recipe = read_recipe(folder / "recipe.toml", ["data.test_every=0", *settings])
    return launch(recipe, folder / "run", engine, resume=True, observer=Display()), RunFolder(
        folder / "run"
    ).read_rounds()


def throttle(bench: Bench) -> None:
    """Real workers train two layers of roberta-base's size. The second round has no loading in it."""
    model, rows = write_model(bench.out / "scale" / "base-sized", **_BASE_SIZED), []
    for board, profile in BOARDS.items():
        settings = [
            f"split={{devices=1, labels=600, board='{board}'}}",
            "rounds=2",
            "update={batch=64, gold_epochs=1}",
            "data.test_rows=1",
        ]
        _, lines = _run(bench, f"throttle-{board}", "local", 600, *settings, model=model)
        cost = lines[-1]["devices"][0]["phases"]["train"]
        speed = cost["flops"] / (cost["time_s"] - profile.transfer_s(cost["bytes_up"] + cost["bytes_down"]))
        rows.append(
            [
                f"`{board}`",
                f"{profile.flops_per_s / 1e9:.0f}",
                f"{speed / 1e9:.1f}",
                f"{cost['flops'] / cost['cpu_s'] / 1e9:.0f}",
            ]
        )
    print_table(["Board", "Profile, GFLOP/s", "Throttled worker", "While it is awake"], rows)


def slow(bench: Bench) -> None:
    """Real processes. The slow device's whole round would take twice the deadline."""
    settings = [
        "split={devices=3, labels=600, board='pi4', gflops=[0.01, 0.01, 0.001]}",
        "rounds=3",
        "round.deadline_s=45",
        "update.gold_epochs=1",
    ]
    _, lines = _run(bench, "slow", "local", 600, *settings)
    rows = [
        [
            line["round"],
            f"{line['wall_s']:.0f}",
            *(
                f"{each.get('work_done', 1):.0%}" if each["contributed"] else "out"
                for each in line["devices"]
            ),
        ]
        for line in lines
    ]
    print_table(["Round", "Seconds, of 45 allowed", "Work done", "", "By the slow device"], rows)


def growth(bench: Bench) -> None:
    """CPU time of the whole launch on `inline`, so that the server and the reading of the data are in it."""
    rows, settings = [], ["method=moments", "split.labels=64"]
    _run(bench, "warm-up", "inline", 200, *settings)
    for count, devices in [(2000, 10), (20_000, 10), (2000, 100), (20_000, 100)]:
        began = time.process_time()
        _run(
            bench,
            f"growth-{count}-{devices}-{time.time():.0f}",
            "inline",
            count,
            *settings,
            f"split.devices={devices}",
        )
        rows.append([f"{count:,}", devices, f"{time.process_time() - began:.1f}"])
    print_table(["Rows", "Devices", "CPU, s"], rows)
    settings = ["method=fedfsl-bias", "split={devices=1, labels=64}", "rounds=1", "round.gold_rounds=1"]
    peaks = [
        [
            f"{count:,}",
            f"{_run(bench, f'peak-{count}', 'local', count, *settings)[0]['peak_rss_bytes'] / 1e6:.0f}",
        ]
        for count in (2000, 20_000)
    ]
    print_table(["Rows on a device", "Its worker's peak, MB"], peaks)


def thousand(bench: Bench) -> None:
    rows, settings = (
        [],
        [
            "method=fedfsl-bias",
            "split={devices=1000, labels=64}",
            "rounds=1",
            "round={devices=1000, gold_rounds=1}",
        ],
    )
    for engine in ("inline", "ray"):
        summary, lines = _run(bench, f"thousand-{engine}", engine, 4000, *settings)
        figures = [
            summary["devices_contributed"],
            f"{summary['wall_s']:.0f}",
            f"{lines[-1]['wall_s']:.0f}",
            f"{len(json.dumps(lines[-1])) / 1e6:.1f}",
        ]
        rows.append([f"`{engine}`", *figures, f"`{summary['model_sha256'][:12]}`"])
    print_table(["Engine", "Devices", "Run, s", "A round of all, s", "Its record, MB", "Model"], rows)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (throttle, slow, growth, thousand)})
