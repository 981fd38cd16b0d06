"""A tiny random masked language model and a task for it, made on the spot for smoke runs and tests."""

import csv
from pathlib import Path
from typing import Any

import tomli_w
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from fewfed.common.seeds import generator

TOPICS = {
    "fruit": ["apple", "pear", "plum", "fig", "lime"],
    "animal": ["cat", "dog", "owl", "fox", "hen"],
    "colour": ["red", "blue", "green", "pink", "grey"],
}
_FILLERS = ["the", "a", "one", "some", "very", "good", "bad", "about", "it", "is", ".", ":"]
_SPECIAL = {
    "cls_token": "<s>",
    "pad_token": "<pad>",
    "sep_token": "</s>",
    "unk_token": "<unk>",
    "mask_token": "<mask>",
}


def write_model(folder: Path, family: str = "roberta", **config: Any) -> Path:
    words = [*_SPECIAL.values(), *TOPICS, *(word for topic in TOPICS.values() for word in topic), *_FILLERS]
    backend = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("<s>", 0), ("</s>", 2)]
    backend.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    transformers.logging.disable_progress_bar()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL).save_pretrained(folder)
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
    shape |= {"vocab_size": len(words), "max_position_embeddings": 130}
    settings = {"pad_token_id": 1, "initializer_range": 0.1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        described = transformers.AutoConfig.for_model(family, **shape | settings | config)
        transformers.AutoModelForMaskedLM.from_config(described).save_pretrained(folder)
    return folder


def write_texts(path: Path, count: int) -> Path:
    random = generator(path.name)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for topic in random.choice(list(TOPICS), count):
            words = [*random.choice(TOPICS[topic], random.integers(3, 7)), *random.choice(_FILLERS, 2)]
            writer.writerow([" ".join(random.permutation(words)), topic])
    return path


def write_project(folder: Path, **keys: Any) -> Path:
    """A model, data and a recipe with `keys` on top. Returns the recipe's path."""
    write_model(folder / "tiny-model")
    train, test = write_texts(folder / "train.csv", 120), write_texts(folder / "test.csv", 60)
    recipe = {
        "model": "tiny-model",
        "threads": 1,
        "task": {"template": "{text} it is {mask}", "labels": {topic: topic for topic in TOPICS}},
        "data": {"train": train.name, "test": test.name},
        "split": {"devices": 2, "labels": 24},
        "tune": {"layers": 2},
    }
    path = folder / "recipe.toml"
    path.write_text(tomli_w.dumps(recipe | keys))
    return path
