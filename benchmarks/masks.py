"""What masks cost: on the light path, and at 1,000 devices.

python -m benchmarks.masks [--data FOLDER] [--table NAME]...
"""

import random
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.frame import Bench, main, print_table
from fewfed.client.masking import Masker
from fewfed.common.protocol.auto import FeatureMoments, MomentSums
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.masks import WORDS, add_mask
from fewfed.common.protocol.message import Envelope
from fewfed.common.protocol.model import Parameters
from fewfed.common.recipe.reading import LIGHT_MODEL
from fewfed.server.clients.pods import dealt, maskings_of, members, new_token
from fewfed.server.run.folder import RunFolder

_LIGHT = ["method=moments", f"model={LIGHT_MODEL}", "backend=onnx", "task.prompt=false", "threads=1"]
_SPLIT = ["split.devices=3", "split.rows=900", "split.labels=64", "data.test_rows=20"]
_DEVICES, _ABSENT = 1000, 0.05


def light(bench: Bench) -> None:
    """Three devices with 300 texts each, as real processes."""
    summary = bench.cut("agnews", 900, 20).run(
        "masks", "agnews", [*_LIGHT, *_SPLIT], cold=True, engine="local"
    )
    records = [each for line in RunFolder(bench.out / "masks").read_rounds() for each in line["devices"]]
    mask_s = sum(each["phases"].get("mask", {}).get("cpu_s", 0) for each in records)
    row = [summary["masked"], sum("reveal" in each["phases"] for each in records)]
    row += [
        f"{summary['device_cpu_s'] / 3:.1f}",
        f"{mask_s / 3:.2f}",
        f"{mask_s / summary['device_cpu_s']:.1%}",
    ]
    header = ["Masked", "Repairs", "A device's CPU, s", "Of that, masks", "Share", "Worker's peak, MB"]
    print_table(header, [[*row, f"{summary['peak_rss_bytes'] / 1e6:.0f}"]])


def thousand(_: Bench) -> None:
    """The moment head's first exchange. The server's times are those of one sum and one mask, multiplied."""
    with tempfile.TemporaryDirectory() as folder:
        masker = Masker(Path(folder), Consent())
        keys = [masker.public_key, *(new_token() + new_token() for _ in range(_DEVICES - 1))]
        devices = {key: Description(name="", version="", board="pi4", key=key) for key in keys}
        pods = dealt([], devices, {}, fixed=False)
        print_table(
            [
                "Features",
                "Reply, MB",
                "Device: CPU, s",
                "Device: memory, MB",
                "Server: adding, s",
                "Server: repair, s",
            ],
            [_costs(masker, pods, width) for width in (768, 1536)],
        )


def _costs(masker: Masker, pods: list[dict[str, str]], width: int) -> list[object]:
    layout = MomentSums.layout({"width": width, "packed": width * (width + 1) // 2, "classes": 4})
    reply = MomentSums(count=300, scatter=np.ones(layout["scatter"]), envelope=Envelope(gold=0, pool=300))
    request, own = FeatureMoments(), masker.public_key
    maskings = [maskings_of(new_token(), pods, _DEVICES) for _ in range(4)]

    def masked() -> np.ndarray:
        admitted = masker.admit(request, maskings.pop()[own].attached(request.payload()))
        return masker.masked(admitted, request, Parameters(), layout, reply).arrays[WORDS]

    absent = {name for name in sorted(members(pods)) if random.random() < _ABSENT}
    staying = members(pod for pod in pods if absent.isdisjoint(pod))
    seeds = sum(key not in staying for name in staying for key in maskings[0][name].neighbours)
    device_s = _least_s(masked)
    tracemalloc.start()
    words, peak = masked(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    total = words.copy()
    adding_s = _DEVICES * _least_s(lambda: np.add(total, words, out=total))
    repair_s = seeds * _least_s(lambda: add_mask(total, bytes(32), "a", "b"))
    return [
        width,
        *(f"{each:.2g}" for each in (words.nbytes / 1e6, device_s, peak / 1e6, adding_s, repair_s)),
    ]


def _least_s(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, repeat=3, number=1))


if __name__ == "__main__":
    main(__doc__, {"light": light, "thousand": thousand})
