"""Series and tables through `init` and `run`, with nothing edited, beside a network under `fedavg`.

python -m benchmarks.sensors --data FOLDER [--table NAME]...
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

import fewfed
from benchmarks.frame import Bench, main, percent, print_table
from benchmarks.sets import folder_of, rows_of, write_set
from fewfed.common.seeds import sample
from fewfed.deploy.workflows.init import write_recipe
from fewfed.server.run.folder import RunFolder

NETWORKS = {"uci_har": "cnn1d", "iscx_vpn": "mlp"}
ROWS = 2000


def summaries(bench: Bench, task: str, labels: int, model: str | None) -> Iterator[dict]:
    """Each seed draws its own rows and labels, which every model shares."""
    source = folder_of(task, bench.data)
    for seed in bench.seeds(3):
        data = bench.out / f"{task}-{labels}-{seed}"
        if not (data / "test.parquet").exists():
            rows = rows_of(source, "train")
            rows = [rows[at] for at in sample(len(rows), ROWS, seed, "rows")]
            shown = set(sample(len(rows), labels, seed, "labels"))
            train = [row if at in shown else row | {"label": None} for at, row in enumerate(rows)]
            write_set(data, train, rows_of(source, "test"))
        recipe, run = data / f"{model or 'default'}.toml", RunFolder(data / (model or "default"))
        if not recipe.exists():
            write_recipe([str(data / "train.parquet")], recipe, model=model)
        if not run.summary.exists():
            overrides = [f"data.test={data / 'test.parquet'}", "data.test_every=0", *bench.overrides]
            fewfed.run(recipe, run.path, engine="inline", overrides=overrides, resume=True)
        yield run.read_summary()


def table(models: Mapping[str, str | None], bench: Bench) -> None:
    bench, rows = replace(bench, out=bench.out / "sensors"), []
    for (task, model), labels in product(models.items(), (64, ROWS)):
        runs = list(summaries(bench, task, labels, model))
        scores = (percent(runs, key) for key in ("accuracy", "gold_only_accuracy"))
        rows.append([f"`{task}`", model or "default", labels, *scores])
    print_table(["", "Model", "Labels", "Accuracy", "Its labels alone"], rows)


if __name__ == "__main__":
    main(__doc__, {"default": partial(table, dict.fromkeys(NETWORKS)), "networks": partial(table, NETWORKS)})
