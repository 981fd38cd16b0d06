"""The five methods together, on `agnews`.

python -m benchmarks.combined [--data FOLDER] [--table NAME]...
"""

from benchmarks.frame import Bench, main, named, percent, print_table
from fewfed.server.report.page import Run, phases

_PARTS = {
    "Nothing": [],
    "FeS: the prompt": ["task.prompt=false"],
    "FeS: pace and centring": ["label.pace=[]", "label.centred=false"],
    "(FL)²: thresholds and status": [
        "label.rule=fixed-threshold",
        "label.threshold=0.8",
        "merge.weights=count",
    ],
    "ODE: valuing and the plan": ["keep.rule=reservoir", "keep.plan=false"],
    "FedPA": ["update.delta=last"],
    "LIFE: leaders": ["levels.share=0"],
}
_HEADER = ["Zero-shot", "12 layers", "8", "4", "Device TFLOP", "Upload, MB"]


def _size(bench: Bench) -> list[str]:
    if bench.paper_scale:
        return ["method=combined", "split={devices=100, labels=64}", "rounds=40"]
    return [
        "method=combined",
        "split={devices=4, rows=400, labels=64}",
        "rounds=4",
        "stream.capacity=24",
        "task.max_length=128",
        "data.test_rows=300",
    ]


def _cells(summary: dict) -> list[str]:
    levels = [percent([level], "accuracy") for level in summary["levels"].values()]
    return [
        percent([summary], "zero_shot_accuracy"),
        *levels,
        f"{summary['flops'] / 1e12:.1f}",
        f"{summary['bytes_up'] / 1e6:.1f}",
    ]


def boards(bench: Bench) -> None:
    """Real Flower processes, throttled, from an empty cache."""
    settings = [*_size(bench), "split.board=['pi5', 'pi4', 'pi5', 'tx2']"]
    summary = bench.run("combined/boards", "agnews", settings, cold=True, engine="local")
    print_table(
        [*_HEADER, "Minutes", "Modelled kJ"],
        [[*_cells(summary), f"{summary['wall_s'] / 60:.0f}", f"{summary['energy_j'] / 1e3:.1f}"]],
    )


def ablation(bench: Bench) -> None:
    """The frozen layers' output comes from a shared cache, so their work is left out."""
    rows = []
    for part, changes in _PARTS.items():
        settings = [*_size(bench), *changes]
        summary = bench.run(named("combined", settings), "agnews", settings)
        first_pass = phases(Run.read(bench.out / named("combined", settings))).get("first_pass", {})
        rows.append([part, *_cells(summary | {"flops": summary["flops"] - first_pass.get("flops", 0)})])
    print_table(["Left out", *_HEADER], rows)


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (boards, ablation)})
