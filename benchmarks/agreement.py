"""Whether `moments` predicts the same however many devices hold the rows, with their classes skewed.

python -m benchmarks.agreement [--data FOLDER] [--table NAME]...
"""

from functools import partial

import numpy as np

from benchmarks.frame import Bench, main, print_table, spread
from fewfed.common.models.model import Predictor
from fewfed.deploy.workflows.dataset import load_dataset

DEVICES = [1, 2, 3, 10]
_PROMPTED = ["split.rows=400", 'task.template="{mask} News: {text}"']  # titles alone
_PLAIN = [*_PROMPTED, "task.prompt=false"]
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("agnews", _PLAIN),
    "sentence-transformers/all-mpnet-base-v2": ("agnews", _PLAIN),
    "intfloat/e5-small-v2": ("agnews", _PLAIN),
    "FacebookAI/roberta-base": ("agnews", _PROMPTED),
    "facebook/dinov2-small": ("cifar10", ["split.rows=200"]),
    "summary": ("uci_har", ["split.rows=400", 'split.by=""']),
    "kernel": ("iscx_vpn", ["split.rows=400"]),
}


def agreement(model: str, bench: Bench) -> None:
    task, own = MODELS[model]
    settings = ["method=moments", f"model={model}", "split.labels=40", "data.test_rows=200", *own]
    settings.append("split.class_skew=0.1")
    test = load_dataset(bench.recipe(task, settings)).test
    accuracies, answers = [], []
    for devices in DEVICES:
        name = f"agreement/{model}-{devices}"
        accuracies.append(bench.run(name, task, [*settings, f"split.devices={devices}"])["accuracy"])
        answers.append(Predictor(bench.out / name).classify([each.inputs for each in test]))
    classes = np.array([[each.value for each in rows] for rows in answers])
    confidences = np.array([[each.confidence for each in rows] for rows in answers])
    print_table(
        ["Model", "Accuracy, by devices", "Rows on which all agree", "Widest gap in confidence"],
        [
            [
                f"`{model}`",
                " / ".join(spread([each]) for each in accuracies),
                spread([(classes == classes[0]).all(axis=0).mean()]),
                f"{np.ptp(confidences, axis=0).max():.1g}",
            ]
        ],
    )


if __name__ == "__main__":
    main(__doc__, {model.split("/")[-1]: partial(agreement, model) for model in MODELS})
