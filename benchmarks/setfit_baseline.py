"""SetFit with its default training, run by `benchmarks.auto` in an environment of its own.

Reads {"train": [[text, label], ...], "test": [...]} from standard input, and writes its result to a file.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from setfit import SetFitModel, Trainer, TrainingArguments

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS_PER_EXAMPLE = 20  # of each kind, as in the SetFit paper


def main(result: str) -> None:
    torch.set_num_threads(1)
    given = json.load(sys.stdin)
    texts, labels = zip(*given["train"], strict=True)
    model = SetFitModel.from_pretrained(MODEL)
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, num_iterations=PAIRS_PER_EXAMPLE, max_length=128, save_strategy="no", report_to="none"
        )
        Trainer(model, arguments, train_dataset=Dataset.from_dict({"text": texts, "label": labels})).train()
    cpu_s = time.process_time() - began
    texts, labels = zip(*given["test"], strict=True)
    right = sum(answer == label for answer, label in zip(model.predict(list(texts)), labels, strict=True))
    Path(result).write_text(json.dumps({"accuracy": float(right / len(labels)), "cpu_s": cpu_s}))


if __name__ == "__main__":
    main(*sys.argv[1:])
