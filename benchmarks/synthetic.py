"""FedProx's Synthetic(1, 1) (Li et al., MLSys 2020): each device has its own inputs and true model."""

from pathlib import Path

import numpy as np

from benchmarks.sets import write_set
from fewfed.common.seeds import generator

_WIDTH, _CLASSES, _TEST_SHARE = 60, 10, 0.1


def write_synthetic(data: Path, seed: int, devices: int, rows: int) -> Path:
    """Make `data/synthetic` unless it is there. Sizes follow FedProx's law, rescaled to `rows` in all."""
    if (data / "synthetic" / "test.parquet").exists():
        return data
    random = generator(seed, "synthetic")
    sizes = np.exp(random.normal(4, 2, devices)) + 50
    parts: dict[str, list[dict]] = {"train": [], "test": []}
    for user, size in enumerate(np.ceil(sizes * rows / sizes.sum()).astype(int)):
        model = random.normal(random.normal(), 1, (_WIDTH + 1, _CLASSES))
        centre = random.normal(random.normal(), 1, _WIDTH)
        inputs = random.normal(centre, np.arange(1, _WIDTH + 1) ** -0.6, (size, _WIDTH)).round(4)
        labels = (inputs @ model[:-1] + model[-1]).argmax(axis=1)
        for at, (values, label) in enumerate(zip(inputs.tolist(), labels.tolist(), strict=True)):
            part = "test" if at < _TEST_SHARE * size else "train"
            parts[part].append({"user": user, "x": values, "label": str(label)})
    write_set(data / "synthetic", parts["train"], parts["test"])
    return data
