"""FedPA (Al-Shedivat et al., ICLR 2021): more local work, fewer rounds.

python -m benchmarks.fedpa [--data FOLDER] [--table NAME]...
"""

import time
from statistics import mean

import numpy as np
import torch

from benchmarks.frame import (
    RATES,
    TUNING_SEED,
    Bench,
    final,
    main,
    mean_curve,
    print_table,
    rounds_to,
    spread,
    tuned,
)
from benchmarks.least_squares import least_squares
from benchmarks.sets import RECIPES
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.loop import Sampler, train
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.features import Features, ProgressCallback
from fewfed.common.models.source import find_model
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.display import Display
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.deploy.workflows.run import launch

_CLIENT = {"update.rate": (RATES, 0.1)}
_SERVER = {"merge.rate": ([0.25, 0.5, 1.0, 2.0, 4.0], 1.0)}
_AVERAGED = ["method=fedavg", "merge.momentum=0.5"]
METHODS = {
    "FedAvg, 1 epoch": ([*_AVERAGED, "update.gold_epochs=1"], _CLIENT | _SERVER),
    "FedAvg, 4 epochs": ([*_AVERAGED, "update.gold_epochs=4"], _CLIENT | _SERVER),
    "`fedadam`, 4 epochs": (["method=fedadam"], _CLIENT | {"merge.rate": (RATES, 0.01)}),
    "`fedpa`, 4 epochs": (["method=fedpa"], _CLIENT | _SERVER | {"update.shrinkage": (RATES, 0.3)}),
}
FLEETS = {  # rows, rounds and settings
    "fashion_mnist": (
        10_000,
        30,
        ["split.devices=100", "split.class_skew=3.0", "round.devices=4", "data.test_every=2"],
    ),
    # With four users a round, a curve's best point would only show who was sampled.
    "uci_har": (10_000, 20, ["round.devices=10", "data.test_every=1"]),
}


def _compare(bench: Bench, task: str) -> None:
    rows, rounds, fleet = FLEETS[task]
    bench = bench.cut(task, rows, 1000)
    base = [*fleet, f"rounds={300 if bench.paper_scale else rounds}", "data.test_rows=1000"]
    results, chosen = {}, {}
    for name, (method, knobs) in METHODS.items():

        def curve(on: Bench, settings: list[str], seed: int, method: list[str] = method) -> dict[int, float]:
            return on.curve(f"fedpa/{task}", task, [*base, *method, *settings, f"seed={seed}"])

        # By the whole curve's mean, since the claim is about speed, and one seed's last rounds are noisy.
        chosen[name] = tuned(lambda keys: mean(curve(bench.tuning(task), keys, TUNING_SEED).values()), knobs)
        results[name] = [curve(bench, chosen[name], seed) for seed in bench.seeds(3)]
    level = max(mean_curve(results["FedAvg, 1 epoch"]).values())
    print_table(
        [f"`{task}`", "Final accuracy", f"Rounds to {level:.1%}", "Tuned"],
        [
            [
                name,
                spread(map(final, curves)),
                rounds_to(level, mean_curve(curves)) or "never",
                " ".join(chosen[name]),
            ]
            for name, curves in results.items()
        ],
    )


def fashion(bench: Bench) -> None:
    _compare(bench, "fashion_mnist")


def activity(bench: Bench) -> None:
    _compare(bench, "uci_har")


def _overhead(bench: Bench, task: str, rows: int) -> list[str]:
    """The sampler's own work, timed apart from a plain round, in whose noise it would be lost."""
    dataset = load_dataset(bench.recipe(task, ["method=fedpa", f"split.rows={rows}"]))
    recipe, examples = dataset.recipe, [example for share in dataset.shares.values() for example in share]
    classifier = build_classifier(find_model(recipe.model), recipe.task, recipe.tune)
    cache = FeatureCache(bench.out / "cache", 10**11)
    features = Features(classifier, [example.inputs for example in examples], "auto", cache)
    labelled = [
        Labelled(features, at, recipe.task.classes.index(each.label)) for at, each in enumerate(examples)
    ]
    update = recipe.update.model_copy(update={"epochs": recipe.update.gold_epochs, "delta": "last"})
    training, steps = (
        TrainContext(classifier, labelled, update, np.random.default_rng(0)),
        -(-rows // update.batch),
    )
    train(training, ProgressCallback())  # fills the cache
    began = time.process_time()
    plain = train(training, ProgressCallback()).shared["weights"]
    round_s, sampler_s = time.process_time() - began, 0.0

    def timed(work, *arguments):
        nonlocal sampler_s
        began = time.process_time()
        result = work(*arguments)
        sampler_s += time.process_time() - began
        return result

    sampler = timed(Sampler, training, steps)
    for _ in range(steps * update.epochs):
        classifier.load({**classifier.loaded(), "weights": classifier.weights() * 1.001})
        timed(sampler.observe)
    ratio = timed(sampler.weights).nbytes / plain.nbytes
    return [f"`{recipe.model}`", rows, f"{round_s:.2f}", f"{sampler_s / round_s:.1%}", f"{ratio:.2f}"]


def overhead(bench: Bench) -> None:
    torch.set_num_threads(1)
    sizes = {"iscx_vpn": 100, "uci_har": 100, "fashion_mnist": 100, "agnews": 16}
    rows = [_overhead(bench, task, count) for task, count in sizes.items()]
    print_table(["Model", "Examples", "FedAvg's round, s", "FedPA adds", "Upload over FedAvg's"], rows)


def paper(bench: Bench) -> None:
    """CIFAR-100, from the Hub. It needs a GPU, and runs only with `--scale paper`."""
    rows = []
    for delta in ("last", "posterior") if bench.paper_scale else ():
        recipe = read_recipe(
            RECIPES / "paper" / "fedpa-cifar100.toml", [f"update.delta={delta}", *bench.overrides]
        )
        summary = launch(recipe, bench.out / "fedpa-paper" / delta, "inline", resume=True, observer=Display())
        rows.append([delta, f"{summary['accuracy']:.1%}"])
    print_table(["Delta", "Accuracy"], rows)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (least_squares, fashion, activity, overhead, paper)})
