"""The public data sets, as folders of `{train,test}.parquet` with `text`, `text_b` and `label`."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.parquet

RECIPES = Path(__file__).parent / "recipes"


@dataclass(frozen=True)
class HubSet:
    name: str
    texts: Callable[[dict], dict[str, str]]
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
}


def folder_of(task: str, data: Path | None) -> Path:
    """`data/task` if a folder is given; otherwise a copy fetched from the Hub on first use."""
    folder = (data or Path("runs/hub-data")) / task
    if data is None and not (folder / "test.parquet").exists():
        import datasets

        source = HUB[task]
        classes = source.classes or list(
            tomllib.loads((RECIPES / f"{task}.toml").read_text())["task"]["labels"]
        )
        folder.mkdir(parents=True, exist_ok=True)
        for part, split in [("train", "train"), ("test", source.test_split)]:
            rows = [
                source.texts(row) | {"label": classes[row[source.label]]}
                for row in datasets.load_dataset(source.name, split=split)
                if row[source.label] >= 0
            ]
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{part}.parquet")
    return folder.resolve()
