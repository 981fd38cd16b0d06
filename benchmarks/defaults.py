"""What `init` and `run` give for text, with nothing edited: by size, with bad names, and across topics.

python -m benchmarks.defaults [--data FOLDER] [--table NAME]...

At small scale each seed draws its rows from one fixed sample of the train rows, so the cache serves them all.
"""

import random
import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import fewfed
from benchmarks.frame import Bench, main, percent, print_table
from benchmarks.sets import folder_of, rows_of, write_set
from fewfed.deploy.workflows.init import write_recipe

TOPICAL = ["agnews", "sst2_sentences", "yahoo"]
_TEST_ROWS = 500
_QUESTIONS = {"what": "thing", "which": "thing", "how": "manner", "why": "reason", "who": "person"}
_ASKS = {"is", "are", "do", "does", "did", "can", "could", "will", "would", "should", "has", "have"}

Row = dict[str, str]


def _by_question(row: Row) -> str:
    first = [*re.findall("[a-z]+", row["text"].lower()), ""][0]
    return _QUESTIONS.get(first, "yes or no" if first in _ASKS else "statement")


def _by_figures(row: Row) -> str:
    text = re.sub(r"#\d+;", "", f"{row['text']} {row['text_b']}")
    return "with figures" if re.search(r"\d", text) else "without figures"


# Classes that cut across the topics, by a rule on the text.
DERIVED: dict[str, tuple[str, Callable[[Row], str]]] = {
    "yahoo-questions": ("yahoo", _by_question),
    "agnews-figures": ("agnews", _by_figures),
}


@dataclass(frozen=True)
class Case:
    task: str
    size: str = "small"
    names: str = "true"  # or shuffled, numbers or off
    labelled: bool = True
    split: Sequence[str] = ()

    def rows(self, bench: Bench, seed: int) -> tuple[list[Row], list[Row]]:
        """The train rows, of which a few keep their labels, and the test rows."""
        source, rule = DERIVED.get(self.task, (self.task, lambda row: row["label"]))
        count, labels, among = (3000, 450, 4000) if source == "clinc150" else (1000, 64, 1200)
        folder = folder_of(source, bench.cut(source, among, _TEST_ROWS).data)
        train, test = (
            [row | {"label": rule(row)} for row in rows_of(folder, each)] for each in ("train", "test")
        )
        draw = random.Random(seed)
        train, names = (
            draw.sample(train, count),
            _renamed(sorted({row["label"] for row in train}), self.names, draw),
        )
        kept = labels * self.labelled
        if self.split:
            train = [row | {"device": f"{row['label']}-{at % 5}"} for at, row in enumerate(train)]
        return (
            [row | {"label": names[row["label"]] if at < kept else ""} for at, row in enumerate(train)],
            [row | {"label": names[row["label"]]} for row in test],
        )

    def run(self, bench: Bench, seed: int) -> dict:
        """The summary, and a function that predicts the test rows."""
        name = "-".join([self.task, self.size, self.names, str(self.labelled), *self.split, str(seed)])
        folder, (train, test) = bench.out / "defaults" / name, self.rows(bench, seed)
        if not (recipe := folder / "recipe.toml").exists():
            write_set(folder, train, test)
            classes = sorted({row["label"] for row in train + test} - {""})
            write_recipe([str(folder / "train.parquet")], recipe, size=self.size, classes=",".join(classes))
        settings = [
            f"data.test={folder / 'test.parquet'}",
            "data.test_every=0",
            f"cache.folder={bench.out / 'cache'}",
        ]
        settings += [*self.split, *["task.names=false"] * (self.names == "off"), *bench.overrides]
        summary = fewfed.run(
            recipe, folder / "run", engine="inline", overrides=settings, resume=True, quiet=True
        )
        return {**summary, "predict": lambda: fewfed.load(folder / "run").predict(test)}

    def runs(self, bench: Bench) -> list[dict]:
        return [self.run(bench, seed) for seed in bench.seeds(3)]


def _renamed(classes: list[str], how: str, draw: random.Random) -> Mapping[str, str]:
    """Shuffled, no class keeps its own name."""
    order = draw.sample(classes, len(classes))
    names = {"shuffled": order[1:] + order[:1], "numbers": list(map(str, range(len(order))))}
    return dict(zip(order, names.get(how, order), strict=True))


def _mean(runs: Sequence[dict], key: str = "accuracy") -> str:
    return f"{100 * statistics.mean(run[key] for run in runs):.1f}"


def sizes(size: str, bench: Bench) -> None:
    runs = {task: Case(task, size).runs(bench) for task in [*TOPICAL, "clinc150"]}
    keys = "gold_only_accuracy", "accuracy"
    rows = [[f"`{task}`", *(percent(own, key) for key in keys)] for task, own in runs.items()]
    rows.insert(
        3, ["Their mean", *(_mean([run for task in TOPICAL for run in runs[task]], key) for key in keys)]
    )
    print_table(["", "Labels alone", f"`{size}`"], rows)


def no_labels(bench: Bench) -> None:
    rows = [
        [f"`{task}`", percent(Case(task, labelled=False).runs(bench), "accuracy")]
        for task in [*TOPICAL, "clinc150"]
    ]
    print_table(["", "Names alone"], rows)


def bad_names(bench: Bench) -> None:
    rows = []
    for names in ("true", "off", "shuffled", "numbers"):
        runs = [Case(task, names=names).runs(bench) for task in TOPICAL]
        rows.append([names, *map(_mean, runs), _mean([run for own in runs for run in own])])
    print_table(["Names", *(f"`{task}`" for task in TOPICAL), "Mean"], rows)


def harm(bench: Bench) -> None:
    runs = {task: Case(task).runs(bench) for task in ["yelp_full", *DERIVED]}
    rows = [
        [f"`{task}`", percent(own, "gold_only_accuracy"), percent(own, "accuracy")]
        for task, own in runs.items()
    ]
    print_table(["", "Labels alone", "`small`"], rows)


def splits(bench: Bench) -> None:
    """One device against ten that hold one class each, on the set whose texts are shortest."""
    rows = []
    for size in ("small", "best"):
        one, ten = (
            [
                row["prediction"]
                for row in Case("sst2_sentences", size, split=split).run(bench, 0)["predict"]()
            ]
            for split in ((), ("split.by=device",))
        )
        rows.append([f"`{size}`", f"{statistics.mean(map(str.__eq__, one, ten)):.1%}"])
    print_table(["", "Agreement"], rows)


if __name__ == "__main__":
    by_size = {size: partial(sizes, size) for size in ("small", "best")}
    main(__doc__, by_size | {table.__name__: table for table in (no_labels, bad_names, harm, splits)})
