import csv
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from fewfed.common.backends.torch.text.classifier import TextClassifier
from fewfed.common.models.source import find_model
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import Parameters
from fewfed.common.recipe.schema import Task, Tune
from fewfed.deploy.simulation.tiny import TOPICS
from fewfed.strategies.core.exchange import Each, Round, Total

FEWFED = str(Path(sys.executable).with_name("fewfed"))
ROOT = Path(__file__).parent.parent
TEXTS = [("apple pear",), ("the cat is a very good cat , some owl",), ("",), ("red blue green pink",)]


def classifier_of(model, tune=None, **task):
    task = {"template": "{text} it is {mask} .", "labels": {topic: topic for topic in TOPICS}} | task
    return TextClassifier(find_model(str(model)), Task(**task), Tune(**tune or {"layers": 2}))


def lines_of(run):
    return [json.loads(line) for line in (run / "rounds.jsonl").read_text().splitlines()]


def play(steps, answer):
    """Run a stage's round, with `answer(query, name)` standing in for each device. Gives the queries too."""
    playing, queries = Round(steps), []
    while exchange := playing.exchange:
        answers = []
        for query in exchange.queries:
            replies = {name: own for name in query.snapshots if (own := answer(query, name)) is not None}
            senders, parts = (
                {name: own.envelope for name, own in replies.items()},
                [own.arrays() for own in replies.values()],
            )
            layout = {key: array.shape for part in parts for key, array in part.items()}
            answers.append(
                Total(senders, query.request.reply.total(parts, layout))
                if exchange.summed
                else Each(senders, replies)
            )
        queries += exchange.queries
        playing.advance(answers)
    return playing.result, queries


def update_to(query, weights, count=1, loss=1.0, status=None, statistics=(), **more):
    """The reply of a device that ended its training there."""
    trained = Parameters(weights=np.asarray(weights), statistics=np.asarray(statistics))
    return query.request.reply.of(
        query.request, query.model, trained, count, loss, envelope=Envelope(status=status), **more
    )


def write_pictures(folder, count, seed=0):
    """A folder per class of noisy stripes and blots, which mirroring and shifting leave in their class."""
    random = np.random.default_rng(seed)
    for at in range(count):
        name = ["across", "blots", "down"][at % 3]
        size = {"across": (8, 1), "blots": (6, 6), "down": (1, 8)}[name]
        coarse = Image.fromarray(random.integers(256, size=(*size, 3), dtype=np.uint8))
        (folder / name).mkdir(parents=True, exist_ok=True)
        coarse.resize((40, 32), Image.Resampling.NEAREST).save(folder / name / f"{at}.png")
    return folder


def write_picture_project(folder):
    write_pictures(folder / "train", 150), write_pictures(folder / "test", 45, seed=1)
    (folder / "recipe.toml").write_text(
        """method = "fl2"
        model = "lenet"
        threads = 1
        task.inputs = ["image"]
        data = { train = "train", test = "test" }
        split = { devices = 2, labels = 30, labels_at = "server", balanced = true }"""
    )
    return folder / "recipe.toml"


def write_image_model(folder, family):
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
    shape |= {"image_size": 32, "patch_size": 8}
    if family == "resnet":
        shape = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
    torch.manual_seed(0)
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **shape)).save_pretrained(
        folder
    )
    settings = {"size": {"height": 32, "width": 32}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def write_number_project(folder, length=1):
    """Three classes in two columns of very different scales, with a few gaps, from six users."""
    random = np.random.default_rng(0)
    for part, count in {"train": 360, "test": 90}.items():
        lines = []
        for at in range(count):
            name, centre = [("a", [0, 0]), ("b", [3, 0]), ("c", [0, 3])][random.integers(3)]
            values = (centre + 0.5 * random.standard_normal((length, 2))) * [1e-3, 1e3] + [0, 5e6]
            tiny, huge = values.T.squeeze().tolist()
            lines.append(
                json.dumps({"user": at % 6, "tiny": tiny, "huge": huge if at % 40 else None, "label": name})
            )
        (folder / f"{part}.jsonl").write_text("\n".join(lines))
    (folder / "recipe.toml").write_text(
        '''model = "mlp"
        rounds = 15
        threads = 1
        data = { train = "train.jsonl", test = "test.jsonl", test_every = 0 }
        split.by = "user"'''
    )
    return folder / "recipe.toml"


def write_light_project(folder, devices):
    """The same numbers, for a run whose processes start quickly, since none imports torch."""
    recipe = write_number_project(folder)
    text = recipe.read_text().replace('split.by = "user"', f"split.devices = {devices}")
    recipe.write_text(text.replace('"mlp"', '"kernel"').replace("rounds = 15", 'method = "moments"'))
    return recipe


def wait_until(ready, limit_s=240):
    give_up = time.monotonic() + limit_s
    while not ready():
        assert time.monotonic() < give_up
        time.sleep(0.1)


def plant(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(content))
        (root / name).chmod(0o755)
    return root


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_rows(path):
    """Without the header."""
    return list(csv.reader(path.read_text().splitlines()))[1:]


def _zero_a_stretch(path):
    content = path.read_bytes()
    start, size = len(content) // 2, max(4, len(content) // 4)
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])


def _cut(path):
    """Between lines, if it has any, which leaves what parses most easily."""
    half = path.read_bytes()[: path.stat().st_size // 2]
    path.write_bytes(half[: half.rfind(b"\n") + 1] or half)


DAMAGES = {"cut": _cut, "emptied": lambda path: path.write_bytes(b""), "zeroed": _zero_a_stretch}
