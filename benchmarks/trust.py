"""Unfamiliar rows and the audit, through `init` and `run` with nothing edited.

python -m benchmarks.trust --data FOLDER [--table NAME]...

`clinc150` also needs out_of_scope_test.parquet.
"""

import csv
import io
import random
import statistics
import string
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import fewfed
from benchmarks.frame import Bench, main, print_table, spread
from benchmarks.sets import folder_of, rows_of, write_set
from fewfed.deploy.workflows.audit import audit as rank
from fewfed.deploy.workflows.init import write_recipe

_DEMO = Path(__file__).parent.parent / "examples/demo"
_KEYBOARD = "qwertyuiop", "asdfghjkl;", "zxcvbnm,./"


def _trained(bench: Bench, name: str, rows: Sequence[dict], labels: int, classes: Sequence[str] = ()) -> Path:
    """The first rows keep their labels."""
    folder = bench.out / "trust" / name
    if not (recipe := folder / "recipe.toml").exists():
        write_set(folder, [row if at < labels else row | {"label": None} for at, row in enumerate(rows)], [])
        write_recipe([str(folder / "train.parquet")], recipe, classes=",".join(classes) or None)
    return _run(bench, recipe, folder / "run")


def _run(bench: Bench, recipe: Path, out: Path) -> Path:
    settings = [f"cache.folder={bench.out / 'cache'}", *bench.overrides]
    fewfed.run(recipe, out, engine="inline", overrides=settings, resume=True, quiet=True)
    return out


def _flagged(run: Path, *groups: Sequence[dict]) -> list[float]:
    model = fewfed.load(run)
    return [statistics.mean(row["unfamiliar"] for row in model.predict(rows)) for rows in groups]


def _print_shares(cases: dict[str, list[float]]) -> None:
    print_table(["Rows", "Flagged, %"], [[name, spread(shares)] for name, shares in cases.items()])


def _keyboard_noise() -> list[dict]:
    """Half is of neighbouring keys, and half of any letters."""
    draw = random.Random(1)

    def word(mashed: bool) -> str:
        keys = draw.choice(_KEYBOARD) if mashed else string.ascii_lowercase
        return "".join(draw.choices(keys, k=draw.randint(3, 9)))

    return [{"text": " ".join(word(at % 2 == 0) for _ in range(draw.randint(1, 5)))} for at in range(100)]


def intents(bench: Bench) -> None:
    """3,000 rows and 450 labels."""
    source = folder_of("clinc150", bench.data)
    train, test, others = (rows_of(source, part) for part in ("train", "test", "out_of_scope_test"))
    classes, draw = sorted({row["label"] for row in train}), random.Random(0)
    run = _trained(bench, "intents", draw.sample(train, 3000), 450, classes)
    shares = _flagged(run, test if bench.paper_scale else draw.sample(test, 1500), others, _keyboard_noise())
    names = "150 intents: in scope", "Out of scope", "Keyboard noise"
    _print_shares({name: [share] for name, share in zip(names, shares, strict=True)})


def few_intents(bench: Bench) -> None:
    """8 intents, 600 rows and 64 labels, against 300 texts of the other intents."""
    train, test = (rows_of(folder_of("clinc150", bench.data), part) for part in ("train", "test"))
    draws = []
    for seed in bench.seeds(5):
        draw = random.Random(seed)
        known = draw.sample(sorted({row["label"] for row in train}), 8)
        rows = draw.sample([row for row in train if row["label"] in known], 600)
        others = draw.sample([row for row in test if row["label"] not in known], 300)
        run = _trained(bench, f"few-intents-{seed}", rows, 64, known)
        draws.append(_flagged(run, [row for row in test if row["label"] in known], others, _keyboard_noise()))
    rows = [[seed, *(spread([share]) for share in shares)] for seed, shares in enumerate(draws)]
    means = ["Mean", *map(spread, zip(*draws, strict=True))]
    print_table(["Draw", "8 intents, % flagged", "Other intents", "Keyboard noise"], [*rows, means])


def audit(bench: Bench) -> None:
    """6 wrong labels among 64, on 200 rows. The run has fitted them."""
    train, found = rows_of(folder_of("agnews", bench.data), "train"), []
    classes = sorted({row["label"] for row in train})
    for seed in bench.seeds(5):
        draw = random.Random(seed)
        rows = [{key: row[key] for key in ("text", "text_b", "label")} for row in draw.sample(train, 200)]
        for at in (planted := draw.sample(range(64), 6)):
            rows[at]["label"] = draw.choice([name for name in classes if name != rows[at]["label"]])
        run = _trained(bench, f"audit-{seed}", rows, 64)
        first = rank(run, str(run.with_name("train.parquet")), "utf-8").table.column("text")[:10]
        found.append(sum(rows[at]["text"] in first for at in planted))
    print_table(["Planted mistakes in the first ten", "Mean"], [[found, f"{statistics.mean(found):.2f}"]])


def numbers(bench: Bench) -> None:
    """1,000 rows and 64 labels, of a sensor and of a table."""
    cases = {}
    for task in ("uci_har", "iscx_vpn"):
        train, test = (rows_of(folder_of(task, bench.data), part) for part in ("train", "test"))
        run = _trained(bench, task, random.Random(0).sample(train, 1000), 64)
        test, columns = random.Random(0).sample(test, 300), fewfed.load(run).task.columns
        groups = {f"`{task}`: test rows": test}
        if task == "uci_har":
            for name, stuck in {"One channel stuck": columns[:1], "Every channel stuck": columns}.items():
                groups[name] = [row | {key: row[key][:1] * len(row[key]) for key in stuck} for row in test]
        else:
            groups["A row of 9999s"] = [dict.fromkeys(columns, 9999)]
        cases |= {name: [share] for name, share in zip(groups, _flagged(run, *groups.values()), strict=True)}
    _print_shares(cases)


def images(bench: Bench) -> None:
    """150 rows and 30 labels."""
    train, test = (rows_of(folder_of("cifar10", bench.data), part) for part in ("train", "test"))
    run, noise = _trained(bench, "images", random.Random(0).sample(train, 150), 30), []
    for pixels in np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8):
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
        noise.append({"image": content.getvalue()})
    usual, odd = _flagged(run, random.Random(0).sample(test, 50), noise)
    _print_shares({"`cifar10`: test rows": [usual], "Noise images": [odd]})


def demo(bench: Bench) -> None:
    if not (recipe := bench.out / "trust/demo/recipe.toml").exists():
        recipe.parent.mkdir(parents=True, exist_ok=True)
        write_recipe([str(_DEMO / "train.csv")], recipe, inputs="text")
    with (_DEMO / "test.csv").open(encoding="utf-8") as file:
        shares = _flagged(
            _run(bench, recipe, recipe.with_name("run")), [*csv.DictReader(file)], _keyboard_noise()
        )
    _print_shares({"The demo's test rows": shares[:1], "Keyboard noise": shares[1:]})


if __name__ == "__main__":
    main(__doc__, {table.__name__: table for table in (few_intents, intents, audit, numbers, demo, images)})
