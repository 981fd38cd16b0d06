"""ODE (Gong et al., WWW 2023): what to keep of a stream, against every baseline.

python -m benchmarks.ode [--data FOLDER] [--table NAME]...

A rate is tuned on other data than is scored: another draw of the synthetic task, or held-out train rows.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from benchmarks.frame import (
    RATES,
    TUNING_SEED,
    Bench,
    climb,
    final,
    main,
    mean_curve,
    print_table,
    rounds_to,
    spread,
)
from benchmarks.ode_cost import cost
from benchmarks.sets import rows_of, write_set
from benchmarks.synthetic import write_synthetic
from fewfed.common.seeds import generator

Curve = dict[int, float]
_VALUING = ["method=ode", "keep.rule=valuable"]
RULES = {
    "Reservoir": ["method=reservoir"],
    "FIFO": ["method=reservoir", "keep.rule=fifo"],
    "Highest loss": ["method=reservoir", "keep.rule=loss"],
    "Gradient norm": ["method=reservoir", "keep.rule=gradient-norm"],
    "FedBalancer": ["method=reservoir", "keep.rule=fedbalancer"],
    "SLD": ["method=reservoir", "keep.rule=sld"],
    "ODE-Est, as published": [*_VALUING, "keep.weights=class"],
    "ODE-Exact, as published": [*_VALUING, "keep.weights=class", "keep.gradient=exact"],
    "`ode` with `valuable`": _VALUING,
    "Unlimited": ["method=reservoir", "keep.rule=all"],
}
PARTS = {
    "Valuing alone": [*_VALUING, "keep.plan=false", "keep.weights=equal"],
    "Coordination alone": ["method=ode", "keep.rule=reservoir"],
}
# In the order of RULES. The paper's activity and traffic data are not ours.
PUBLISHED = {
    "synthetic": [79.6, "", 78.4, 83.3, 78.6, 82.4, "82.8, 5.9x", "87.1, 9.5x", "", 88.1],
    "fashion_mnist": [71.3, "", 52.0, 41.5, 60.4, 69.2, "72.7, 1.2x", "72.7, 1.35x", "", 71.4],
    "uci_har": [67.3, "", 48.2, 51.0, 48.3, 56.2, "70.4, 1.55x", "73.6, 2.2x", "", 77.5],
    "iscx_vpn": [89.3, "", 69.0, 69.3, 72.2, 72.3, "95.3, 2.5x", "95.3, 2.5x", "", 96.0],
}
FLEETS = {
    "fashion_mnist": ["split.devices=25", "split.class_skew=3.0", "stream.capacity=5"],
    "uci_har": ["stream.capacity=5"],
    "iscx_vpn": ["split.devices=30", "split.class_skew=1.0", "stream.capacity=10"],
}
PAPER_RATE = ["update.rate=1e-4", "update.schedule=constant"]


def _schedule(bench: Bench, rounds: int) -> list[str]:
    rounds = 1000 if bench.paper_scale else rounds
    return [f"rounds={rounds}", f"stream.period={rounds // 2}", "data.test_every=4", "data.test_rows=1000"]


def _rare(train: list[dict], test: list[dict]) -> tuple[list[dict], list[dict]]:
    """Half of the classes lose nine rows in ten, in training alone."""
    return [row for at, row in enumerate(train) if int(row["label"]) < 5 or at % 10 == 0], test


def _wrong(train: list[dict], test: list[dict]) -> tuple[list[dict], list[dict]]:
    random = generator("wrong labels")
    for at in random.permutation(len(train))[: len(train) // 10]:
        train[at]["label"] = str((int(train[at]["label"]) + random.integers(1, 10)) % 10)
    return train, test


def _synthetic(bench: Bench, settings: Sequence[str], seed: int, spoil: Callable | None = None) -> Curve:
    size = (200, 1_000_000) if bench.paper_scale else (30, 5_000)
    data = write_synthetic(bench.out / "ode-data" / str(seed), seed, *size)
    if spoil:
        clean, data = data / "synthetic", data / spoil.__name__
        if not (data / "synthetic" / "test.parquet").exists():
            write_set(data / "synthetic", *spoil(rows_of(clean, "train"), rows_of(clean, "test")))
    base = [*_schedule(bench, 100), f"round.devices={10 if bench.paper_scale else 3}", f"seed={seed}"]
    name = f"ode/synthetic{spoil.__name__ if spoil else ''}"
    return replace(bench, data=data).curve(name, "synthetic", [*base, *settings])


def _tuned(bench: Bench, settings: list[str], seeds: int, spoil: Callable | None = None) -> list[Curve]:
    def at(rate: float, seed: int = TUNING_SEED) -> Curve:
        return _synthetic(bench, [*settings, f"update.rate={rate}"], seed, spoil)

    rate = climb(lambda rate: final(at(rate)), RATES, 0.3)
    return [at(rate, seed) for seed in bench.seeds(seeds)]


def _cell(curves: list[Curve], reservoir: list[Curve]) -> str:
    """Points gained on reservoir, seed for seed, and the mean curve's speed-up to its final accuracy."""
    if curves == reservoir:
        return spread(map(final, curves))
    reservoir = reservoir[: len(curves)]
    level = final(mean_curve(reservoir))
    theirs, ours = (rounds_to(level, mean_curve(each)) for each in (reservoir, curves))
    gain = spread(final(mine) - final(other) for mine, other in zip(curves, reservoir, strict=True))
    return f"{'+' * (gain[0] != '-')}{gain}" + (f", {theirs / ours:.2f}x" if ours else "")


def synthetic(bench: Bench) -> None:
    """The paper's rate learns next to nothing in 100 rounds, so it gets 500, and only ODE's parts."""
    slow = [*PAPER_RATE, *_schedule(bench, 500), "data.test_every=10"]
    results = {}
    for name, settings in (RULES | PARTS).items():
        seeds = 5 if name in ("Reservoir", "`ode` with `valuable`", "Valuing alone") else 3
        wanted = bench.paper_scale or seeds == 5 or name in ("ODE-Est, as published", "Coordination alone")
        slowly = [_synthetic(bench, [*settings, *slow], seed) for seed in bench.seeds(seeds) if wanted]
        results[name] = slowly, _tuned(bench, settings, seeds)
    published = dict(zip(RULES, PUBLISHED["synthetic"], strict=True))
    rows = []
    for name, both in results.items():
        pairs = zip(both, results["Reservoir"], strict=True)
        cells = [_cell(curves, reservoir) if curves else "" for curves, reservoir in pairs]
        rows.append([name, len(both[1]), *cells, published.get(name, "")])
    print_table(["", "Seeds", "Rate 1e-4", "Each rate tuned", "Published"], rows)


def _real(bench: Bench, task: str, rules: Mapping[str, list[str]]) -> list[str]:
    """Every rule trains at the rate that suits reservoir best."""
    base = [*_schedule(bench, 80), *FLEETS[task], "round.devices=3"]
    bench = bench.cut(task, 2000 if task == "uci_har" else 4000, 1000)

    def at(on: Bench, settings: list[str], rate: float, seed: int = TUNING_SEED) -> Curve:
        return on.curve(f"ode/{task}", task, [*base, *settings, f"update.rate={rate}", f"seed={seed}"])

    tuning = bench.tuning(task)
    rate = climb(lambda rate: final(at(tuning, RULES["Reservoir"], rate)), RATES, 0.03)
    results = {name: [at(bench, each, rate, seed) for seed in bench.seeds(3)] for name, each in rules.items()}
    return [_cell(curves, results["Reservoir"]) for curves in results.values()]


def real(bench: Bench) -> None:
    columns = [column for task in FLEETS for column in (_real(bench, task, RULES), PUBLISHED[task])]
    header = [cell for task in FLEETS for cell in (f"`{task}`", "Published")]
    print_table(["", *header], zip(RULES, *columns, strict=True))


def preset(bench: Bench) -> None:
    rules = {"Reservoir": RULES["Reservoir"], "`ode`": ["method=ode"]}
    curves = [_tuned(bench, settings, 5) for settings in rules.values()]
    columns = [[_cell(each, curves[0]) for each in curves], *(_real(bench, task, rules) for task in FLEETS)]
    print_table(["", "Synthetic", *(f"`{task}`" for task in FLEETS)], zip(rules, *columns, strict=True))


def regimes(bench: Bench) -> None:
    """The synthetic task with one thing changed, and each rule's rate tuned for that change."""
    variants = {
        "As above": ([], None),
        "Capacity 2": (["stream.capacity=2"], None),
        "Capacity 30": (["stream.capacity=30"], None),
        "1 local step": (["update.epochs=1"], None),
        "15 local steps": (["update.epochs=15"], None),
        "1 device a round": (["round.devices=1"], None),
        "6 devices a round": (["round.devices=6"], None),
        "Drifting classes": (["stream.order=class"], None),
        "Rare classes": ([], _rare),
        "10% wrong labels": ([], _wrong),
    }
    rules = ["Reservoir", "`ode` with `valuable`"]
    rows = []
    for name, (changes, spoil) in variants.items():
        seeds = 10 if name in ("As above", "Capacity 2", "Drifting classes", "Rare classes") else 3
        results = [_tuned(bench, [*RULES[rule], *changes], seeds, spoil) for rule in rules]
        rows.append([name, len(results[0]), *(_cell(curves, results[0]) for curves in results)])
    print_table(["", "Seeds", *rules], rows)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (preset, synthetic, real, regimes, cost)})
