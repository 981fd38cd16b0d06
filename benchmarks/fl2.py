"""(FL)² (Lee et al., NeurIPS 2024): labels at the server alone, for images and text.

python -m benchmarks.fl2 [--data FOLDER] [--table NAME]...
"""

from dataclasses import replace

from benchmarks.frame import TUNING_SEED, Bench, main, percent, print_table
from benchmarks.sets import RECIPES, folder_of, rows_of, write_set
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.cli.display import Display
from fewfed.deploy.workflows.run import launch

AT_SERVER = ["split.labels_at=server"]
FORTY = [*AT_SERVER, "split.labels=40", "split.balanced=true"]
AS_PUBLISHED = "update.gold_view=weak"
# By set and number of labels: (FL)² and its best baseline, at Dirichlet 0.1, Dirichlet 0.3 and IID.
PUBLISHED = {
    ("cifar10", 10): ["19.2 / 16.6", "24.3 / 16.9", "38.9 / 16.7"],
    ("cifar10", 40): ["36.4 / 25.6", "43.5 / 38.0", "81.5 / 75.3"],
    ("svhn", 40): ["21.5 / 20.7", "31.0 / 26.3", "75.3 / 53.4"],
    ("svhn", 250): ["88.0 / 82.3", "92.6 / 72.3", "94.6 / 71.6"],
    ("cifar100", 100): ["10.4 / 9.8", "12.1 / 12.4", "14.4 / 13.9"],
    ("cifar100", 400): ["23.5 / 13.5", "25.4 / 18.9", "28.1 / 27.9"],
}


def dirichlet(concentration: float | None, classes: int = 10) -> list[str]:
    """The paper gives a concentration per class, and `class_skew` is their sum."""
    return [f"split.class_skew={concentration * classes}"] if concentration else []


def _on_fashion(bench: Bench, settings: list[str], seeds: int = 1) -> str:
    small = ["split.devices=50", "split.rows=10000"]
    size = ["split.devices=100"] if bench.paper_scale else small
    name = "fl2-fashion/" + "-".join(settings)
    summaries = bench.over_seeds(name, "fashion_mnist", [*FORTY, *size, *settings, "threads=1"], seeds)
    return percent(summaries, "accuracy")


def fashion(bench: Bench) -> None:
    """Alone, the server gets at least as many rounds of training as under `fl2`, warm-up included."""
    alone = ["method=server-only", "rounds=150"]
    variants = {
        "`server-only`, weak views": alone,
        "`server-only`, strong views": [*alone, "update.gold_view=strong"],
        "`fl2`, weak views at the server": ["method=fl2", AS_PUBLISHED],
        "`fl2`": ["method=fl2"],
    }
    print_table(["", "IID"], [[name, _on_fashion(bench, each, seeds=3)] for name, each in variants.items()])


def attempts(bench: Bench) -> None:
    """Scored on train rows that no device holds."""
    train, data = rows_of(folder_of("fashion_mnist", bench.data), "train"), bench.out / "fl2-tuning"
    write_set(data / "fashion_mnist", train[:10_000], train[-2000:])
    bench, base = replace(bench, data=data), [*FORTY, "split.devices=50", f"seed={TUNING_SEED}", "threads=1"]
    five_epochs = ["update.epochs=5", "update.schedule=constant", "rounds=20", "data.test_every=5"]
    variants = {
        "`server-only`, strong views": ["method=server-only", "rounds=150", "update.gold_view=strong"],
        "`fl2`": ["method=fl2"],
        "five epochs, constant rate": ["method=fl2", *five_epochs],
        "centred": ["method=fl2", "label.centred=true"],
    }
    rows = []
    for name, settings in variants.items():
        curve = bench.curve("fl2-attempts", "fashion_mnist", [*base, "data.test_every=25", *settings])
        rows.append([name, ", ".join(f"{at}: {100 * score:.1f}" for at, score in curve.items())])
    print_table(["", "Accuracy by round"], rows)


def baselines(bench: Bench) -> None:
    rows = [
        [
            f"`{method}`",
            *(
                _on_fashion(bench, [f"method={method}", AS_PUBLISHED, *dirichlet(each)])
                for each in (None, 0.3)
            ),
        ]
        for method in ("fl2", "semifl", "fedmatch", "fedcon")
    ]
    print_table(["", "IID", "Dirichlet 0.3"], rows)


def ablation(bench: Bench) -> None:
    variants = {
        "`fl2`": [],
        "fixed threshold": ["label.rule=fixed-threshold"],
        "no sharpness loss": ["update.loss=plain"],
        "equal weights": ["merge.weights=uniform"],
    }
    print_table(
        ["", "IID"],
        [[name, _on_fashion(bench, ["method=fl2", AS_PUBLISHED, *each])] for name, each in variants.items()],
    )


def pretrained(bench: Bench) -> None:
    size = [] if bench.paper_scale else ["split.rows=740", "data.test_rows=400"]
    summaries = bench.over_seeds("fl2-cifar10", "cifar10", ["method=auto", "split.devices=10", *FORTY, *size])
    print_table(
        ["Gold only", "`auto`"], [[percent(summaries, key) for key in ("gold_only_accuracy", "accuracy")]]
    )


def text(bench: Bench) -> None:
    size = [] if bench.paper_scale else ["split.rows=1000", "data.test_rows=500"]
    settings = ["method=fl2", "split.devices=10", "split.labels=64", *AT_SERVER, *size]
    summaries = bench.over_seeds("fl2-agnews", "agnews", settings)
    keys = ["zero_shot_accuracy", "gold_only_accuracy", "accuracy"]
    print_table(["Zero-shot", "Gold only", "`fl2`"], [[percent(summaries, key) for key in keys]])


def paper(bench: Bench) -> None:
    """The paper's whole table, from the Hub. It needs a GPU, and runs only with `--scale paper`."""
    rows = []
    for (task, labels), published in PUBLISHED.items() if bench.paper_scale else []:
        for concentration, theirs in zip([0.1, 0.3, None], published, strict=True):
            split = [f"split.labels={labels}", *dirichlet(concentration, 100 if task == "cifar100" else 10)]
            ours = []
            for method in ("fl2", "semifl"):
                summaries = []
                for seed in bench.seeds(3):
                    settings = [*split, f"method={method}", f"seed={seed}", *bench.overrides]
                    recipe = read_recipe(RECIPES / "paper" / f"fl2-{task}.toml", settings)
                    out = bench.out / "fl2-paper" / f"{task}-{labels}-{concentration}-{method}-{seed}"
                    summaries.append(launch(recipe, out, "inline", resume=True, observer=Display()))
                ours.append(percent(summaries, "accuracy"))
            rows.append([task, labels, concentration or "IID", *ours, theirs])
    print_table(["Set", "Labels", "Dirichlet", "`fl2`", "`semifl`", "Published / its best baseline"], rows)


if __name__ == "__main__":
    main(
        __doc__,
        {
            table.__name__: table
            for table in (fashion, attempts, baselines, ablation, pretrained, text, paper)
        },
    )
