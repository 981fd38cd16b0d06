"""The labelling page, with a script in the place of a person.

order:  accuracy after 32 and 64 labels in the page's order and in a random one, and the page's own estimate.
speed:  on 20,000 short texts, through the page's server.
"""

import csv
import shutil
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import httpx
import numpy as np
from filelock import FileLock

from benchmarks.frame import Bench, main, print_table, spread
from benchmarks.sets import folder_of, rows_of
from fewfed.common.models.choice import source_for
from fewfed.common.models.embedder import Embedder
from fewfed.common.models.saved import build_encoder
from fewfed.common.recipe.reading import build_recipe, settled
from fewfed.common.seeds import sample
from fewfed.deploy.labelling.file import FileRows
from fewfed.deploy.labelling.head import phrases_of
from fewfed.deploy.labelling.labels import Labels
from fewfed.deploy.labelling.page import labelling
from fewfed.deploy.labelling.rows import Row
from fewfed.deploy.labelling.session import Session

SETS = ("agnews", "yahoo", "clinc150")
MOST_CLASSES = 20
ROWS = {"train": 2500, "test": 600}
POOL, BUDGETS = 1000, (32, 64)
REFIT_EVERY = 16  # the page refits as fast as it can, which for a person is about every label
MANY_ROWS, TIMED_LABELS = 20_000, 40


def embedder_of(columns: list[str]) -> Embedder:
    recipe = settled(build_recipe({"task": {"inputs": columns, "labels": {"a": "a", "b": "b"}}}), kind="text")
    return Embedder(build_encoder(source_for(recipe), recipe.task, recipe.tune))


def encoded(bench: Bench, name: str, part: str) -> dict[str, np.ndarray]:
    if not (path := bench.out / f"labelling-{name}-{part}.npz").exists():
        rows = rows_of(folder_of(name, bench.data), part)
        columns, every = [key for key in rows[0] if key != "label"], sorted({row["label"] for row in rows})
        classes = [every[at] for at in sample(len(every), MOST_CLASSES, 0, "intents")]
        rows = [row for row in rows if row["label"] in classes]
        rows, embedder = [rows[at] for at in sample(len(rows), ROWS[part], 0, "rows")], embedder_of(columns)
        x = embedder.rows([tuple(row[key] or "" for key in columns) for row in rows])
        y, names = [classes.index(row["label"]) for row in rows], embedder.names_if_used(phrases_of(classes))
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, x=x, y=y, classes=classes, names=names)
    return dict(np.load(path))


class EncodedRows:
    """As much of `Rows` as a session needs to pick and learn."""

    def __init__(self, data: dict[str, np.ndarray], keys: Sequence[int], lock: Path) -> None:
        self.keys, self.lock, self._data = set(keys), FileLock(lock), data
        self._labels = Labels(tuple(data["classes"].tolist()))

    def read(self) -> Labels:
        return self._labels

    def write(self, labels: Labels) -> None:
        self._labels = labels

    def get(self, keys: Sequence[int]) -> dict[int, Row]:
        return dict.fromkeys(keys, Row((), {}))

    def embed(self, keys: Sequence[int]) -> dict[int, np.ndarray]:
        return {key: self._data["x"][key] for key in keys}

    def embed_names(self, phrases: Sequence[str]) -> np.ndarray:
        return self._data["names"][[phrases_of(self._labels.classes).index(each) for each in phrases]]


def labelled(bench: Bench, train: dict, test: dict, seed: int, *, at_random: bool) -> list[float]:
    """The accuracy at each budget; then the last estimate, and whether its interval held the accuracy."""
    keys = sample(len(train["x"]), POOL, seed, "pool")
    session = Session(EncodedRows(train, keys, bench.out / "labelling.lock"), seed)
    learner, scores = session.learner, []
    learner.features.update(session.rows.embed(keys))
    learner.passed = learner.total
    for count in range(BUDGETS[-1] + 1):
        if count in BUDGETS or not (at_random or count % REFIT_EVERY):
            while learner.step(session.labels):
                pass
        if count in BUDGETS:
            scores.append(np.mean(learner.fitted.head.probabilities(test["x"]).argmax(axis=1) == test["y"]))
        key, _, origin = (learner.order[count], None, "random") if at_random else session.next_row("script")
        session.label(key, str(train["classes"][train["y"][key]]), origin)
    estimate = learner.fitted.estimate
    return [*scores, estimate.accuracy, estimate.low <= scores[-1] <= estimate.high]


def order(bench: Bench) -> None:
    found = {}
    for name in SETS:
        train, test = (encoded(bench, name, part) for part in ROWS)
        runs = [
            [labelled(bench, train, test, seed, at_random=each) for each in (True, False)]
            for seed in bench.seeds(5)
        ]
        found[name] = np.array(runs, float)
    found["Mean"] = np.mean(list(found.values()), axis=0)
    header = [f"{way}, {count}" for count in BUDGETS for way in ("Random", "Page")]
    print_table(
        ["Set", *header, "Its estimate at 64", "Intervals that held it"],
        [
            [
                name,
                *(spread(own[:, way, at]) for at in (0, 1) for way in (0, 1)),
                spread(own[:, 1, 2]),
                f"{own[:, 1, 3].mean():.0%}",
            ]
            for name, own in found.items()
        ],
    )


def speed(bench: Bench) -> None:
    """The texts are three words long, so that twenty of them are quick to encode."""
    texts = {}
    for row in rows_of(folder_of("clinc150", bench.data), "train"):
        words = row["text"].split()
        texts |= {" ".join(words[at : at + 3]): row["label"] for at in range(len(words) - 2)}
    truth = dict([*texts.items()][:MANY_ROWS])
    shutil.rmtree(folder := bench.out / "labelling-speed", ignore_errors=True)
    folder.mkdir(parents=True)
    with (data := folder / "texts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text in truth)])
    embedder, twenty = embedder_of(["text"]), [(text,) for text in truth][:20]
    embedder.rows(twenty)
    session = Session(FileRows(str(data), inputs=["text"]))
    with labelling(session, 0, "fewfed") as address:
        url = httpx.URL(address)
        client = httpx.Client(base_url=url.join("/api"), params=url.params, trust_env=False, timeout=600)

        def next_row() -> dict | None:
            return client.post("next", json={"tab": "script"}).json()["row"]

        def answer(row: dict) -> None:
            label = {
                "key": row["key"],
                "origin": row["origin"],
                "label": truth[row["texts"][0][1]],
                "new": True,
            }
            client.post("label", json=label).raise_for_status()

        while not (row := next_row()):
            time.sleep(0.25)
        answer(row)
        first = session.learner.passed
        while session.learner.passed < MANY_ROWS:
            time.sleep(1)
        waits, encodings = [], []
        for _ in range(TIMED_LABELS):
            row, started = next_row(), time.perf_counter()
            answer(row), next_row()
            waits.append(time.perf_counter() - started)
        client.close()
    for _ in range(TIMED_LABELS):  # in CPU time, so that a busy machine counts against the page alone
        started = time.process_time()
        embedder.rows(twenty)
        encodings.append(time.process_time() - started)
    wait, encoding = map(statistics.median, (waits, encodings))
    times = [f"{1000 * each:.0f} ms" for each in (wait, max(waits), encoding)]
    print_table(
        ["Rows", "Encoded at the first label", "Key to next row: median", "Longest", "Twenty texts", "Ratio"],
        [[f"{len(truth):,}", first, *times, f"{wait / encoding:.2f}"]],
    )


if __name__ == "__main__":
    main(__doc__, {"order": order, "speed": speed})
