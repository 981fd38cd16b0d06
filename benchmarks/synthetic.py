"""Generated sets, in which each device has a task of its own."""

from pathlib import Path

import numpy as np

from benchmarks.sets import write_set
from fewfed.common.seeds import generator

_WIDTH, _CLASSES, _TEST_SHARE = 60, 10, 0.1


def write_synthetic(data: Path, seed: int, devices: int, rows: int) -> Path:
    """Make `data/synthetic`: FedProx's Synthetic(1, 1) (Li et al., MLSys 2020), rescaled to `rows` in all."""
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


def write_tasks(data: Path, seed: int, owners: int, rows: int) -> Path:
    """Make `data/tasks`: owners of four classes, whose means partly agree and lie in one hidden subspace.

    Four of the 24 dimensions carry the class, and the others louder noise. The test file has 20 more owners.
    """
    if (data / "tasks" / "test.parquet").exists():
        return data
    shared = generator(seed, "tasks")
    rotation, centres = np.linalg.qr(shared.standard_normal((24, 24)))[0], shared.normal(0, 0.5, (4, 4))

    def owner(user: int, count: int) -> list[dict]:
        random = generator(seed, "task", user)
        means, labels = centres + random.standard_normal((4, 4)), random.permutation(count) % 4
        hidden = np.hstack([random.normal(means[labels], 0.5), random.normal(0, 1.5, (count, 20))])
        pairs = zip((hidden @ rotation).round(4).tolist(), labels.tolist(), strict=True)
        return [{"user": user, "x": values, "label": str(label)} for values, label in pairs]

    train = [row for user in range(owners) for row in owner(user, rows)]
    write_set(data / "tasks", train, [row for user in range(-20, 0) for row in owner(user, 80)])
    return data
