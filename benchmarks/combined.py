"""The five methods together, on nine devices that see 1,200 texts with 64 labels.

python -m benchmarks.combined [--data FOLDER] [--table NAME]...
"""

from benchmarks.frame import Bench, main, named, percent, print_table
from fewfed.server.report.runs import Run, phases

_PARTS = {
    "Nothing": [],
    "FeS: the prompt": ["task.prompt=false"],
    "FeS: the pace": ["label.pace=[]"],
    "(FL)²: thresholds and status": [
        "label.rule=fixed-threshold",
        "label.threshold=0.8",
        "merge.weights=count",
    ],
    "ODE: valuing": ["keep.rule=reservoir"],
    "FedPA": ["update.delta=last"],
    "LIFE: leaders": ["levels.share=0"],
    "All tuning": ["rounds=0"],
}
_HEADER = ["Zero-shot", "12 layers", "8", "4", "Device TFLOP", "Upload, MB"]


def _size(bench: Bench) -> list[str]:
    if bench.paper_scale:
        return ["method=combined", "split={devices=100, labels=64}", "rounds=40"]
    return ["method=combined", "split={devices=9, labels=64}", "task.max_length=128"]


def _cut(bench: Bench, task: str) -> Bench:
    """Every seed deals out the same rows, so all share their features."""
    return bench.cut(task, 1200, 500)


def _cells(summary: dict) -> list[str]:
    levels = [percent([level], "accuracy") for level in summary["levels"].values()]
    return [
        percent([summary], "zero_shot_accuracy"),
        *levels,
        f"{summary['flops'] / 1e12:.1f}",
        f"{summary['bytes_up'] / 1e6:.1f}",
    ]


def _accuracy(bench: Bench, task: str) -> None:
    settings = _size(bench)
    runs = _cut(bench, task).over_seeds(
        named(f"combined/{task}", [*settings, *bench.overrides]), task, settings, 3
    )
    levels = [percent([each["levels"][depth] for each in runs], "accuracy") for depth in runs[0]["levels"]]
    more = [[each[key] for each in runs] for key in ("tuning_kept", "masked")]
    row = [
        f"`{task}`",
        percent(runs, "zero_shot_accuracy"),
        *levels,
        *more,
        f"{runs[0]['bytes_up'] / 1e6:.0f}",
    ]
    print_table(["Set", *_HEADER[:4], "Tuning kept", "Masked", "Upload, MB"], [row])


def news(bench: Bench) -> None:
    _accuracy(bench, "agnews")


def reviews(bench: Bench) -> None:
    _accuracy(bench, "sst2_sentences")


def boards(bench: Bench) -> None:
    """Real Flower processes, throttled, from an empty cache."""
    settings = [*_size(bench), "split.board=['pi5', 'pi4', 'tx2']"]
    summary = _cut(bench, "agnews").run("combined/boards", "agnews", settings, cold=True, engine="local")
    print_table(
        [*_HEADER, "Minutes", "Modelled kJ"],
        [[*_cells(summary), f"{summary['wall_s'] / 60:.0f}", f"{summary['energy_j'] / 1e3:.1f}"]],
    )


def ablation(bench: Bench) -> None:
    """The frozen layers' output comes from a shared cache, so their work is left out."""
    rows = []
    for part, changes in _PARTS.items():
        settings = [*_size(bench), *changes]
        summary = _cut(bench, "agnews").run(named("combined", settings), "agnews", settings)
        first_pass = phases(Run.read(bench.out / named("combined", settings))).get("first_pass", {})
        rows.append([part, *_cells(summary | {"flops": summary["flops"] - first_pass.get("flops", 0)})])
    print_table(["Left out", *_HEADER], rows)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (news, reviews, boards, ablation)})
