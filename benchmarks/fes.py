"""FeS (Cai et al., MobiCom 2023): accuracy, cost and ablations.

python -m benchmarks.fes [--data FOLDER] [--table NAME]...
"""

import json
import subprocess
import sys
import time
import tracemalloc
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.frame import Bench, main, percent, print_table
from fewfed.client.keep.pool import kept_positions
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.boards import BOARDS
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.features import EXACT, Features
from fewfed.common.models.model import Predictor
from fewfed.common.models.source import find_model
from fewfed.common.recipe.schema import Keep
from fewfed.deploy.cli.display import Display
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.deploy.workflows.run import launch
from fewfed.server.run.folder import RunFolder

# With roberta-large: gold labels with a prompt, and with pseudo labels too.
PUBLISHED = {"agnews": (68.4, 90.2), "mnli": (42.4, 77.4), "yahoo": (41.8, 66.9), "yelp_full": (51.2, 58.2)}
COLUMNS = ["Zero-shot", "Opening", "Gold only", "`fes`"]
POOLS = {"fes": 400, "fedfsl-bias": 400, "fedfsl": 48, "fedcls": 48}
SCORES = ["zero_shot_accuracy", "gold_only_accuracy", "accuracy"]


def setting(bench: Bench, task: str = "agnews", rows: int = 1000, devices: int = 10) -> list[str]:
    common = ["method=fes", "split.labels=64", "split.label_skew=100"]
    if not bench.paper_scale:
        short = ["task.max_length=128", "rounds=2"] if task == "yelp_full" else []
        return [*common, *short, f"split.rows={rows}", f"split.devices={devices}", "data.test_rows=500"]
    fleet = ["split.devices=100", "split.class_skew=1.0"] if task == "agnews" else ["split.devices=1000"]
    return [
        *common,
        *fleet,
        "model=FacebookAI/roberta-large",
        "tune.layers=8",
        "rounds=60",
    ]


def _scores(bench: Bench, name: str, summaries: list[dict]) -> list[str]:
    openings = [RunFolder(bench.out / f"{name}-{seed}").read_rounds()[0] for seed in range(len(summaries))]
    zero_shot, gold_only, final = (percent(summaries, key) for key in SCORES)
    return [zero_shot, percent(openings, "accuracy"), gold_only, final]


def labels(bench: Bench) -> None:
    """On every test row, since a sample of them cannot tell a gain of 1 point from one of 2."""
    rows, base = [], [each for each in setting(bench, rows=2000) if not each.startswith("data.test_rows")]
    for name, skew in {"skewed": 0.001, "even": 100}.items():
        settings = [*base, f"split.label_skew={skew}"]
        summaries = bench.over_seeds(f"fes-labels/{name}", "agnews", settings, usual=3)
        rows.append([name, *_scores(bench, f"fes-labels/{name}", summaries)])
    print_table(["Gold labels", *COLUMNS], rows)


def tasks(bench: Bench) -> None:
    rows = []
    for task, published in PUBLISHED.items():
        summaries = bench.over_seeds(f"fes-tasks/{task}", task, setting(bench, task))
        rows.append([f"`{task}`", *_scores(bench, f"fes-tasks/{task}", summaries), *published])
    print_table(["Task", *COLUMNS, "Published, gold only", "Published"], rows)


def entailment(bench: Bench) -> None:
    """The paper's model, with a small pool. Only the last model is scored, since each pass takes minutes."""
    sizes = ["model=FacebookAI/roberta-large", "split.rows=124", "data.test_rows=400"]
    for seed in bench.seeds(1):
        recipe = bench.recipe("mnli", [*setting(bench, "mnli"), *sizes, f"seed={seed}"])
        out, unscored = bench.out / f"fes-entailment/{seed}", recipe.data.model_copy(update={"test": None})
        summary = launch(recipe.changed(data=unscored), out, "inline", resume=True, observer=Display())
        test = load_dataset(recipe).test
        cache = FeatureCache(bench.out / "cache", recipe.cache.limit_bytes)  # so that scoring resumes too
        answers = Predictor(out).classify([example.inputs for example in test], cache=cache)
        accuracy = np.mean([each.value == row.label for each, row in zip(answers, test, strict=True)])
        row = [seed, summary["deepening"], f"{100 * accuracy:.1f}", f"{summary['device_cpu_s']:.0f}"]
        print_table(["Seed", "Deepening", "Accuracy", "Device CPU, s"], [row])


def deepening(bench: Bench) -> None:
    """Whether the check for hard tasks changes `agnews`: a short pair of runs, then the run of `tasks`."""
    short = [*setting(bench, rows=124), "round.gold_rounds=1", "rounds=1", "data.test_rows=40"]
    runs = {
        name: bench.run(f"fes-deepening/{name}", "agnews", [*short, *changes], cold=True)
        for name, changes in {"preset": [], "four-layers": ["tune.layers=4"]}.items()
    }
    runs["whole"] = bench.over_seeds("fes-tasks/agnews", "agnews", setting(bench))[0]
    rows = [
        [name, run["deepening"], *(percent([run], key) for key in SCORES), run["model_sha256"][:12]]
        for name, run in runs.items()
    ]
    print_table(["", "Deepening", "Zero-shot", "Gold only", "`fes`", "Model"], rows)


def columns(bench: Bench) -> None:
    """The paper's five columns on `agnews`, all tuning the preset's layers."""
    base = setting(bench)
    both = bench.over_seeds("fes-tasks/agnews", "agnews", base)
    unprompted = bench.over_seeds("fes-columns/no-prompt", "agnews", [*base, "task.prompt=false"])
    every_label = [each for each in base if not each.startswith("split.label")]
    oracle = bench.over_seeds(
        "fes-columns/all-labels",
        "agnews",
        [*every_label, "method=fedavg", "rounds=3", "update.gold_epochs=1"],
    )
    ours = [(oracle, 2), (unprompted, 1), (both, 1), (unprompted, 2), (both, 2)]
    print_table(
        ["", "All labels", "Neither", "Prompt only", "Pseudo labels only", "Both"],
        [
            ["Here", *(percent(runs, SCORES[at]) for runs, at in ours)],
            ["Published", 93.0, 64.8, 68.4, 67.5, 90.2],
        ],
    )


def ablation(bench: Bench) -> None:
    """Pools this small are below the filter's minimum, so the filter is ablated by forcing it on."""
    variants = {
        "preset": [],
        "no pacing": ["label.pace=[]"],
        "filter to 40%": ["keep.share=0.4", "keep.minimum=1"],
        "no plan": ["tune.layers=all"],
    }
    rows = []
    for name, changes in variants.items():
        folder = "fes-tasks/agnews" if name == "preset" else f"fes-ablation/{name.replace(' ', '-')}"
        summaries = bench.over_seeds(folder, "agnews", [*setting(bench), *changes])
        lines = RunFolder(bench.out / f"{folder}-0").read_rounds()
        phases = [item for line in lines for record in line["devices"] for item in record["phases"].items()]
        # The runs share a cache, so only what follows the first pass can be compared.
        flops = sum(cost.get("flops", 0) for phase, cost in phases if phase != "first_pass")
        rows.append(
            [
                name,
                percent(summaries, "accuracy"),
                f"{flops / 1e12:.0f}",
                f"{summaries[0]['bytes_up'] / 1e6:.0f}",
            ]
        )
    print_table(["", "Accuracy", "TFLOP after the first pass", "Upload, MB"], rows)


def cost(bench: Bench, stock_rounds: int = 8) -> None:
    """Each from an empty cache, in fp32 as on a board, on one thread."""
    base = [
        *setting(bench, devices=20),
        "split.class_skew=1.0",
        "precision=fp32",
        "threads=1",
        "task.max_length=128",
    ]
    few = [] if bench.paper_scale else ["rounds=1", "round.gold_rounds=3"]
    whole = [] if bench.paper_scale else ["round.devices=5"]  # each reply is a whole model, held in memory
    curves = {"stock, biases": _stock(bench, base, "bias", stock_rounds)}
    if bench.paper_scale:
        curves["stock, all weights"] = _stock(bench, base, "all", stock_rounds)
    for method, changes in {
        "fes": [],
        "fedfsl-bias": few,
        "fedfsl": [*few, *whole],
        "fedcls": [] if bench.paper_scale else [*whole, "rounds=6"],
    }.items():
        bench.run(f"fes-cost/{method}", "agnews", [*base, f"method={method}", *changes], cold=True)
        curves[f"`{method}`"] = RunFolder(bench.out / "fes-cost" / method).read_rounds()
    header = ["Round", "Accuracy", "Device CPU, s", "Upload, MB", "Pi 4, h", "Pi 4, kJ", "TX2, h", "TX2, kJ"]
    print_table(["", *header], [[name, *row] for name, lines in curves.items() for row in _curve(lines)])

    def cpu_s_to(accuracy: float, lines: list[dict]) -> float | None:
        spent = accumulate(line["device_cpu_s"] for line in lines)
        return next(
            (cpu_s for line, cpu_s in zip(lines, spent, strict=True) if (line["accuracy"] or 0) >= accuracy),
            None,
        )

    best = max(line["accuracy"] or 0 for line in curves["stock, biases"])
    reached = {name: cpu_s_to(best, lines) for name, lines in curves.items()}
    rows = [
        [name, f"{cpu_s:.0f}", f"{reached['stock, biases'] / cpu_s:.1f}"]
        for name, cpu_s in reached.items()
        if cpu_s
    ]
    print_table([f"To {best:.1%}", "Device CPU, s", "Times less than stock"], rows)
    peaks = {"stock, biases": curves["stock, biases"][-1]["peak_rss_bytes"]}
    peaks |= {f"`{method}`": worker_peak(bench, "agnews", method, 50) for method in POOLS}
    print_table(["", "Peak memory, MB"], [[name, f"{peak / 1e6:,.0f}"] for name, peak in peaks.items()])


def short_cost(bench: Bench) -> None:
    """`cost` in half the time: the stock baseline stops after one round with pseudo labels."""
    cost(bench, stock_rounds=1)


def _stock(bench: Bench, settings: list[str], tune: str, rounds: int) -> list[dict]:
    """The stock baseline, on the same devices, labels and test rows."""
    dataset, folder = load_dataset(bench.recipe("agnews", settings)), bench.out / "fes-cost"
    recipe, task = dataset.recipe, dataset.recipe.task

    def rows(examples: list) -> list[dict]:
        return [dict(zip(task.columns, each.inputs, strict=True), label=each.label) for each in examples]

    federation = {
        "model": recipe.model,
        "seed": recipe.seed,
        **task.model_dump(include={"template", "labels", "max_length"}),
    }
    federation |= {
        "devices": {name: rows(share) for name, share in dataset.shares.items()},
        "test": rows(dataset.test),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "federation.json").write_text(json.dumps(federation))
    out = RunFolder(folder / f"stock-{tune}")
    if sum(line["stage"] == "pseudo" for line in out.read_rounds()) < rounds or not out.summary.exists():
        script = Path(__file__).with_name("stock_baseline.py")
        options = ["--tune", tune, "--rounds", str(rounds), "--threads", "1", "--out", out.path]
        options += ["--evaluate-every", "6"]
        subprocess.run([sys.executable, script, folder, *options], check=True, stdout=sys.stderr)
    return out.read_rounds()


def _curve(lines: list[dict]) -> list[list[str]]:
    """Costs so far at each round that was scored. Hours and energy are modelled."""
    rows, total = [], np.zeros(6)
    for line in lines:
        size, modelled = line["bytes_up"] + line["bytes_down"], []
        for board in (BOARDS["pi4"], BOARDS["tx2"]):
            # Both profiles have one speed, so our own runs' time holds for either.
            time_s = line.get("modelled_s") or board.time_s(line["slowest_device_flops"], size / 5)
            modelled += [time_s / 3600, board.energy_j(line["flops"], size) / 1000]
        total += [line["device_cpu_s"], line["bytes_up"] / 1e6, *modelled]
        if line["accuracy"] is not None:
            figures = [
                f"{value:,.{digits}f}" for value, digits in zip(total, [0, 0, 2, 1, 2, 1], strict=True)
            ]
            rows.append([f"{line['round']}, {line['stage']}", f"{100 * line['accuracy']:.1f}", *figures])
    return rows


def worker_peak(bench: Bench, task: str, method: str, pool: int) -> int:
    """Of one real worker, since devices under `inline` share a process."""
    settings = [f"method={method}", "split.labels=8", "round.gold_rounds=1", "rounds=1", "precision=fp32"]
    settings += [f"split.rows={pool}", f"label.count={max(4, pool // 25)}", "data.test_rows=1"]
    summary = bench.run(f"fes-memory/{task}-{method}", task, settings, cold=True, engine="local")
    return summary["peak_rss_bytes"]


def memory(bench: Bench) -> None:
    """On texts of the full length."""
    peaks = {method: worker_peak(bench, "yelp_full", method, pool) for method, pool in POOLS.items()}
    rows = [[f"`{method}`", POOLS[method], f"{peak / 1e6:,.0f}"] for method, peak in peaks.items()]
    print_table(["", "Pool", "Worker's peak, MB"], rows)


def agreement(bench: Bench) -> None:
    """How often bf16, which devices use where they have it, predicts as fp32 does."""
    dataset = load_dataset(bench.recipe("agnews", [*setting(bench), "seed=0"]))
    recipe, texts = dataset.recipe, [example.inputs for example in dataset.test]
    classifier = build_classifier(find_model(recipe.model), recipe.task, recipe.tune)
    cache = FeatureCache(bench.out / "cache", recipe.cache.limit_bytes)

    def predictions(precision: str) -> np.ndarray:
        blocks = Features(classifier, texts, precision, cache, shared_cache=True).outputs(cache_outputs=True)
        return np.concatenate([block.logits.argmax(axis=1) for block in blocks])

    same = predictions(EXACT) == predictions("bf16")
    print_table(["Texts", "The same label in bf16"], [[len(same), f"{same.mean():.1%}"]])


def filtering(bench: Bench) -> None:
    """The filter alone, on random vectors of roberta-base's width."""
    rows = []
    for size in (5_000, 50_000):
        random = np.random.default_rng(0)
        vectors = (random.standard_normal(768, np.float32) for _ in range(size))
        tracemalloc.start()
        began = time.process_time()
        kept = kept_positions(vectors, size, Keep(rule="representative"))
        rows.append(
            [
                size,
                len(kept),
                f"{time.process_time() - began:.0f}",
                f"{tracemalloc.get_traced_memory()[1] / 1e6:.0f}",
            ]
        )
        tracemalloc.stop()
    print_table(["Texts", "Kept", "CPU, s", "Peak memory, MB"], rows)


if __name__ == "__main__":
    main(
        __doc__,
        {
            table.__name__: table
            for table in (
                labels,
                tasks,
                entailment,
                deepening,
                columns,
                ablation,
                cost,
                short_cost,
                memory,
                agreement,
                filtering,
            )
        },
    )
