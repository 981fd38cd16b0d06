"""The fast path beside stock transformers: the same texts, trainable tensors and batches, in one process.

python -m benchmarks.speed [--data FOLDER]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.frame import add_data_argument, print_table, recipe_for
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.loop import train
from fewfed.common.backends.torch.batches import uses_bf16
from fewfed.common.backends.torch.text.classifier import TextClassifier
from fewfed.common.models.cache import FeatureCache
from fewfed.common.models.features import Features, ProgressCallback
from fewfed.common.models.source import find_model
from fewfed.deploy.workflows.dataset import load_dataset

SCORING_BATCH = 16  # the fast path's block


def cpu_s(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


class Stock:
    def __init__(self, ours: TextClassifier) -> None:
        self.ours = ours
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(ours.source.folder)
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(ours.source.folder).to(ours.device)
        for name, tensor in self.model.named_parameters():
            tensor.requires_grad_(f"model.{name}" in ours.trainable)
        self.model.get_output_embeddings().bias.requires_grad_(True)
        self.words = ours.text.verbalizer().token_ids
        self.shares = torch.tensor(ours.text.verbalizer().shares)

    def logits(self, texts: list) -> torch.Tensor:
        batch = self.tokenizer.pad(
            {"input_ids": [self.ours.text.encode(text).ids for text in texts]}, return_tensors="pt"
        )
        logits = self.model(**batch.to(self.model.device)).logits[
            batch.input_ids == self.tokenizer.mask_token_id
        ]
        return logits[:, self.words].cpu() @ self.shares.T

    @torch.inference_mode()
    def score(self, texts: list) -> torch.Tensor:
        self.model.eval()
        return torch.cat(
            [self.logits(texts[at : at + SCORING_BATCH]) for at in range(0, len(texts), SCORING_BATCH)]
        )

    def train(self, texts: list, labels: list[int], batch: int) -> None:
        moving = [tensor for tensor in self.model.train().parameters() if tensor.requires_grad]
        optimiser = torch.optim.AdamW(moving, lr=1e-3)
        for at in range(0, len(texts), batch):
            logits = self.logits(texts[at : at + batch])
            torch.nn.functional.cross_entropy(logits, torch.tensor(labels[at : at + batch])).backward()
            torch.nn.utils.clip_grad_norm_(moving, 1.0)
            optimiser.step()
            optimiser.zero_grad()


def score(features: Features) -> torch.Tensor:
    return torch.tensor(features.logits({}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_argument(parser)
    parser.add_argument("--texts", type=int, default=96)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    recipe = recipe_for("agnews", arguments.data, ["method=fedavg", f"split.rows={arguments.texts}"])
    dataset = load_dataset(recipe)
    recipe, [examples] = dataset.recipe, dataset.shares.values()
    texts = [example.inputs for example in examples]
    labels = [recipe.task.classes.index(example.label) for example in examples]
    ours = TextClassifier(find_model(recipe.model), recipe.task, recipe.tune)
    stock, untrained = Stock(ours), ours.loaded()
    stock.score(texts[:2]), score(Features(ours, texts[:2]))  # page the weights in

    began = time.process_time()
    expected = stock.score(texts)
    stock_scoring_s = time.process_time() - began
    stock_training_s = cpu_s(lambda: stock.train(texts, labels, recipe.update.batch))
    rows = [
        [
            "stock",
            *(f"{1000 * s / len(texts):.0f} ms" for s in [stock_scoring_s] * 2 + [stock_training_s]),
            "",
        ]
    ]

    def measure(precision: str, folder: Path) -> list[str]:
        ours.load(untrained)
        features = Features(ours, texts, precision, FeatureCache(folder, 10**10))
        first_s, logits = cpu_s(lambda: score(features)), []
        cached_s = cpu_s(lambda: logits.append(score(features)))
        gold = [Labelled(features, at, label) for at, label in enumerate(labels)]
        training_s = cpu_s(
            lambda: train(
                TrainContext(ours, gold, recipe.update, np.random.default_rng(0)), ProgressCallback()
            )
        )
        pairs = [(first_s, stock_scoring_s), (cached_s, stock_scoring_s), (training_s, stock_training_s)]
        cells = [f"{1000 * mine / len(texts):.0f} ms, {theirs / mine:.1f}x" for mine, theirs in pairs]
        return [*cells, f"{(logits[0] - expected).abs().max():.1e}"]

    for name in ["fp32", "bf16"][: 1 + uses_bf16("auto", ours.device)]:
        with tempfile.TemporaryDirectory() as folder:
            rows.append([f"fewfed, {name}", *measure(name, Path(folder))])
    print_table(
        ["CPU per text", "First-pass scoring", "Cached scoring", "Cached training", "Largest logit error"],
        rows,
    )


if __name__ == "__main__":
    main()
