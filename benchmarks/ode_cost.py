"""What judging and storing an arrival costs a fed device: from the request's bytes to the commit on disk."""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.frame import Bench, print_table
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.meters.meter import PeakMemory
from fewfed.client.model_cache import ModelCache
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import build_recipe
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.up import settings_for

SHAPES = {"linear": (1, 60), "mlp": (23, 1), "cnn1d": (6, 128)}  # columns, and values in each
RULES = {
    "`valuable`": ["method=ode", "keep.rule=valuable"],
    "`valuable`, last layer": ["method=ode", "keep.rule=valuable", "keep.gradient=head"],
    **{
        f"`{rule}`": ["method=reservoir", f"keep.rule={rule}"]
        for rule in ("reservoir", "fifo", "loss", "gradient-norm", "fedbalancer", "sld")
    },
}
_BATCH, _CLASSES = 100, 10


def _fed(model: str, overrides: list[str], arrivals: int) -> tuple[float, float, float]:
    """CPU ms an arrival; peak MB over a device that has judged one, after 2,000 arrivals and after all."""
    (width, length), random = SHAPES[model], np.random.default_rng(0)
    columns = [f"column{at}" for at in range(width)]
    task = {"inputs": columns, "length": length, "labels": {str(at): str(at) for at in range(_CLASSES)}}
    recipe = build_recipe({"model": model, "task": task, "threads": 1}, overrides)

    def request(count: int) -> bytes:
        cells = random.standard_normal((count, width, length)).round(4).tolist()
        labels = random.integers(_CLASSES, size=count).tolist()
        rows = [
            dict(zip(columns, row, strict=True), label=label)
            for row, label in zip(cells, labels, strict=True)
        ]
        return json.dumps(rows).encode()

    with tempfile.TemporaryDirectory() as folder:
        DeviceFolder(Path(folder)).allow_clear()
        settings = settings_for(DeviceFolder(Path(folder)), recipe, "bench", "pi4")
        device, setup = Device(settings, ModelCache(), None), settings.own
        classifier = build_classifier(settings.model, setup.task, setup.tune)
        valued = classifier.head if setup.keep.gradient == "head" else classifier
        direction = random.standard_normal(sum(each.numel() for each in valued.parameters()), np.float32)
        fields = {"verb": "listen", "setup": setup.model_dump(), "turn": 0, "snapshot": None, "keep": []}
        news = Payload(fields | {"clock": 1}, classifier.loaded() | {"direction": direction})
        if error := Payload.from_bytes(device.answer(news.to_bytes())).fields.get("error"):
            raise RuntimeError(error)
        requests = [request(_BATCH) for _ in range(10)]
        LocalApi(device).feed(request(1))
        memory, peaks = PeakMemory(), []
        memory.take_bytes()
        idle, began = psutil.Process().memory_info().rss, time.process_time()
        for at in range(arrivals // _BATCH):
            LocalApi(device).feed(requests[at % len(requests)])
            if (at + 1) * _BATCH in (2000, arrivals):
                peaks.append((memory.take_bytes() - idle) / 1e6)
        return 1000 * (time.process_time() - began) / arrivals, peaks[0], max(peaks)


def _apart(model: str, overrides: list[str], arrivals: int) -> tuple[float, float, float]:
    """In a process of its own, which has no freed memory of an earlier measurement to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_fed, model, overrides, arrivals).result()


def cost(bench: Bench) -> None:
    rows = [
        [name, *("{:.2f} ms, {:.1f} MB".format(*_apart(model, overrides, 2000)) for model in SHAPES)]
        for name, overrides in RULES.items()
    ]
    print_table(["Rule", *(f"`{model}`" for model in SHAPES)], rows)
    _, early, late = _apart("linear", RULES["`valuable`"], 1_000_000)
    print_table(["MB after 2,000 arrivals", "After 1,000,000"], [[f"{early:.1f}", f"{late:.1f}"]])
