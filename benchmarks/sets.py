"""The public data sets, as folders of `{train,test}.parquet` with their input columns and `label`."""

import gzip
import io
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

RECIPES = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class HubSet:
    name: str
    cells: Callable[[dict], dict]
    test_split: str = "test"
    label: str = "label"
    classes: tuple[str, ...] = ()  # by the Hub's class number, where that is not the recipe's order


HUB = {
    # The Hub's copy joins title and description.
    "agnews": HubSet("fancyzhx/ag_news", lambda row: {"text": row["text"], "text_b": ""}),
    "mnli": HubSet(
        "nyu-mll/multi_nli",
        lambda row: {"text": row["premise"], "text_b": row["hypothesis"]},
        "validation_matched",
        classes=("entailment", "neutral", "contradiction"),
    ),
    "yahoo": HubSet(
        "community-datasets/yahoo_answers_topics",
        lambda row: {"text": f"{row['question_title']} {row['question_content']} {row['best_answer']}"},
        label="topic",
    ),
    "yelp_full": HubSet("Yelp/yelp_review_full", lambda row: {"text": row["text"]}),
    "sst2_sentences": HubSet("SetFit/sst2", lambda row: {"text": row["text"]}, "validation"),
    "cifar10": HubSet("uoft-cs/cifar10", lambda row: {"image": _png(row["img"])}),
    "fashion_mnist": HubSet("zalando-datasets/fashion_mnist", lambda row: {"image": _png(row["image"])}),
}
_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")  # the package dataset-fashion-mnist


def folder_of(task: str, data: Path | None, copies: Path = Path("runs/hub-data")) -> Path:
    """`data/task` if it exists; otherwise a copy, made on first use from the Hub or from Debian's package."""
    folder = data / task if data and (data / task).exists() else copies / task
    if not (folder / "test.parquet").exists():
        debian = task == "fashion_mnist" and _DEBIAN_FASHION.exists()
        if not debian and (data or task not in HUB):
            raise SystemExit(f"Give --data a folder that holds {task}/train.parquet and test.parquet.")
        classes = list(tomllib.loads((RECIPES / f"{task}.toml").read_text())["task"]["labels"])
        train, test = (
            _debian_rows(part, classes) if debian else _hub_rows(HUB[task], part, classes)
            for part in ("train", "test")
        )
        write_set(folder, train, test)
    return folder.resolve()


def rows_of(folder: Path, part: str) -> list[dict]:
    return pyarrow.parquet.read_table(folder / f"{part}.parquet").to_pylist()


def write_set(folder: Path, train: list[dict], test: list[dict]) -> None:
    """`test.parquet` comes last, so that it marks a whole set."""
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in {"train": train, "test": test}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{part}.parquet")


def held_out(rows: list[dict]) -> tuple[list[dict], list[dict]]:
    """Train rows split four to one, by user where there are users, for tuning."""
    keys = [row.get("user", at) for at, row in enumerate(rows)]
    held = set(sorted(set(keys))[::5])
    train, test = (
        [row for key, row in zip(keys, rows, strict=True) if (key in held) == side] for side in (False, True)
    )
    return train, test


def _hub_rows(source: HubSet, part: str, classes: list[str]) -> list[dict]:
    import datasets

    rows = datasets.load_dataset(source.name, split=source.test_split if part == "test" else part)
    names = source.classes or classes
    return [source.cells(row) | {"label": names[row[source.label]]} for row in rows if row[source.label] >= 0]


def _debian_rows(part: str, classes: list[str]) -> list[dict]:
    def read(name: str, header_bytes: int) -> np.ndarray:
        path = _DEBIAN_FASHION / f"{'t10k' if part == 'test' else part}-{name}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    pairs = zip(read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8), strict=True)
    return [{"image": _png(Image.fromarray(pixels)), "label": classes[label]} for pixels, label in pairs]


def _png(image: Image.Image) -> bytes:
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()
