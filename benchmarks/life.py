"""LIFE, as we reconstructed it from its slides: three depths of roberta-base on GLUE.

python -m benchmarks.life [--data FOLDER] [--table NAME]...

All tables but `skew` and `heads` run LIFE without the preset's closed-form heads. The small scale tunes
biases, for one pass over the rows. The paper tunes every weight.
"""

import numpy as np

from benchmarks.frame import Bench, main, named, percent, print_table
from fewfed.common.stats.measures import scores
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.server.run.folder import RunFolder

DEPTHS = ["12", "8", "4"]
METHODS = ["life", "inclusivefl", "all-small", "all-large", "strong-only"]
_PUBLISHED = "stages=['levels']"  # no closed-form heads, so that it compares with its baselines
_UNEVEN, _SKEWED = "levels.ratios=[1, 6, 19]", "split.class_skew=0.6"
# The fleet, then LIFE's and InclusiveFL's published scores by depth. Their skew is sorted by level.
FLEETS = {
    "1:1:1": ([], "90.0 / 91.5 / 83.4", "90.6 / 89.1 / 78.8"),
    "1:6:19": ([_UNEVEN], "86.8 / 85.6 / 81.2", "81.5 / 82.6 / 79.7"),
    "1:1:1, skewed": ([_SKEWED], "88.5 / 89.9 / 68.7", "85.0 / 90.4 / 62.2"),
    "1:6:19, skewed": ([_UNEVEN, _SKEWED], "", ""),
}
MEASURES = {
    "cola": "matthews",
    "stsb": "pearson",
    "qnli": "accuracy",
    "mnli": "accuracy",
    "mrpc": "f1",
    "rte": "accuracy",
}


def _size(bench: Bench, rows: int, rounds: int = 9, devices: int = 26) -> list[str]:
    if bench.paper_scale:
        return ["split.devices=26", "tune.rule=all", "update.batch=32", "rounds=100"]
    return [f"split.devices={devices}", f"split.rows={rows}", "round.devices=3", f"rounds={rounds}"]


def _method(bench: Bench, fleet: list[str], method: str) -> list[str]:
    """Ratios do not matter where all train one model. Strong devices alone keep their one seat a round."""
    seats = ["round.devices=1"] if method == "strong-only" and not bench.paper_scale else []
    own = [each for each in fleet if each != _UNEVEN or not method.startswith("all-")]
    return [*_size(bench, 3000), *own, *seats, f"method={method}"]


def _runs(bench: Bench, task: str, settings: list[str], seeds: int = 1) -> list[dict]:
    settings = [*settings, *[_PUBLISHED] * ("method=life" in settings)]
    return bench.over_seeds(named(f"life/{task}", settings), f"glue/{task}", settings, seeds)


def _by_depth(summaries: list[dict], measure: str = "accuracy") -> list[str]:
    levels = [summary["levels"] for summary in summaries]
    return [percent([each[depth] for each in levels if depth in each], measure) for depth in DEPTHS]


def _row(summaries: list[dict]) -> list[str]:
    return [*_by_depth(summaries), f"{np.mean([each['flops'] for each in summaries]) / 1e12:.0f}"]


def _fleet(bench: Bench, name: str, methods: list[str], seeds: int) -> list[list[str]]:
    fleet, *published = FLEETS[name]
    theirs = dict(zip(METHODS, published, strict=False))
    runs = {each: _runs(bench, "sst2", _method(bench, fleet, each), seeds) for each in methods}
    return [[name, f"`{method}`", *_row(runs[method]), theirs.get(method, "")] for method in methods]


def even(bench: Bench) -> None:
    print_table(["Fleet", "", *DEPTHS, "TFLOP", "Published"], _fleet(bench, "1:1:1", METHODS[:3], 3))


def heads(bench: Bench) -> None:
    """The preset with no tuning, on the rows of `even`."""
    settings = [*_size(bench, 3000), "method=life", "rounds=0"]
    print_table([*DEPTHS, "TFLOP"], [_row(bench.over_seeds("life/heads", "glue/sst2", settings, 3))])


def longer(bench: Bench) -> None:
    """In 21 rounds `all-small` trains on as many examples as LIFE's smallest model does in 9 and a relay."""
    base = _size(bench, 3000, rounds=21)
    runs = {each: _runs(bench, "sst2", [*base, f"method={each}"], 3) for each in ("life", "all-small")}
    print_table(["", *DEPTHS, "TFLOP"], [[f"`{method}`", *_row(own)] for method, own in runs.items()])


def fleets(bench: Bench) -> None:
    rows = [row for name in FLEETS for row in _fleet(bench, name, METHODS, 1)]
    print_table(["Fleet", "", *DEPTHS, "TFLOP", "Published"], rows)


def skew(bench: Bench) -> None:
    """The preset as it comes. Every seed deals out the same rows, so all share their features."""
    rows, cut = [], bench.cut("sst2", 1040, 500)
    for name in ("1:1:1, skewed", "1:6:19, skewed"):
        settings = ["method=life", "split.devices=26", *FLEETS[name][0]]
        runs = cut.over_seeds(named("life/skew", [*settings, *bench.overrides]), "glue/sst2", settings, 3)
        worst = min(level["accuracy"] for each in runs for level in each["levels"].values())
        served = [each["levels"]["12"]["serves"] for each in runs]
        rows.append(
            [name, *_by_depth(runs), f"{100 * worst:.1f}", served, [each["tuned_levels"] for each in runs]]
        )
    print_table(["Fleet", *DEPTHS, "Worst", "12 serves", "Tuning kept"], rows)


def _constant(bench: Bench, task: str, settings: list[str]) -> str:
    """The score of always answering with the commonest class, or with any one number."""
    if MEASURES[task] == "pearson":
        return "0.0"
    dataset = load_dataset(bench.recipe(f"glue/{task}", settings))
    truth = np.array([dataset.recipe.task.target(example.label) for example in dataset.test])
    guess = np.full_like(truth, np.bincount(truth).argmax())
    return percent([scores(np.eye(dataset.recipe.task.outputs)[guess], truth)], MEASURES[task])


def glue(bench: Bench) -> None:
    rows = []
    for task, measure in MEASURES.items():
        base = [*_size(bench, 600, 4, 12), *([] if bench.paper_scale else ["data.test_rows=200"])]
        cells = [
            " / ".join(_by_depth(_runs(bench, task, [*base, f"method={each}"]), measure))
            for each in METHODS[:2]
        ]
        rows.append([f"`{task}`", measure, *cells, _constant(bench, task, base)])
    print_table(["Task", "Measure", "`life`", "`inclusivefl`", "Majority class"], rows)


def ablation(bench: Bench) -> None:
    variants = {
        "p 0.3, T 3, top down": [],
        **{f"p {share}": [f"levels.share={share}"] for share in (0, 0.7, 1)},
        **{f"T {period or 'never'}": [f"levels.period={period}"] for period in (1, 0)},
        "bottom up": ["levels.order=up"],
    }
    base = [*_size(bench, 1000, 6, 18), "method=life", "levels.relay=0"]  # which would hide the differences
    base += [] if bench.paper_scale else ["data.test_rows=400"]
    print_table(
        ["", *DEPTHS],
        [[name, *_by_depth(_runs(bench, "sst2", base + each))] for name, each in variants.items()],
    )


def cost(bench: Bench) -> None:
    """Real workers in fp32, with the same rows at each depth and nobody leading."""
    rows = []
    for method, depth in {"all-large": "12", "all-small": "4"}.items():
        settings = [f"method={method}", "split.rows=96", "rounds=1", "data.test_rows=1", "precision=fp32"]
        summary = bench.run(f"life-cost/{method}", "glue/sst2", settings, cold=True, engine="local")
        training = RunFolder(bench.out / "life-cost" / method).read_rounds()[0]["devices"][0]["phases"][
            "train"
        ]
        per_example = [f"{training['flops'] / 96e9:.2f}", f"{1000 * training['cpu_s'] / 96:.0f}"]
        rows.append([depth, *per_example, f"{summary['peak_rss_bytes'] / 1e6:.0f}"])
    print_table(["Layers", "GFLOP an example", "CPU, ms", "Worker's peak, MB"], rows)


if __name__ == "__main__":
    main(
        __doc__,
        {table.__name__: table for table in (skew, heads, even, longer, fleets, glue, ablation, cost)},
    )
