"""What can be checked of a kit with no board: `python -m benchmarks.boards [BOARD]...`, on Debian 12 for
x86-64.

Each board's pins are fetched as aarch64 wheels, in a real offline kit. That kit's worker then trains a round
under qemu, as the board's own processor. It needs qemu-user-static, and about 3 GB in runs/boards.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.arm import PROCESSORS, install, python_on, unpack_debian
from fewfed.client.settings import DeviceSettings
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.models.source import find_model
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.worker_socket import relayed
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.processes.group import ProcessGroup
from fewfed.deploy.simulation.tiny import write_project
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.server.fleet.folder import FleetFolder
from tests.rig import until

_CLOUD_INIT_NEEDS = ["configobj", "jsonpatch", "jsonschema", "oauthlib", "pyserial", "netifaces-plus"]


def check_first_boot(kit: Path, out: Path) -> None:
    """With cloud-init unpacked and never installed, since an installed one would run at the next boot."""
    root = unpack_debian(out / "cloud-init", "amd64", "download", "cloud-init")
    if not (needs := out / "cloud-init/needs").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", needs, *_CLOUD_INIT_NEEDS], check=True
        )
    command = [
        sys.executable,
        root / "usr/bin/cloud-init",
        "schema",
        "--config-file",
        kit / "first-boot/user-data",
    ]
    subprocess.run(
        command, env=os.environ | {"PYTHONPATH": f"{root}/usr/lib/python3/dist-packages:{needs}"}, check=True
    )


def train_a_round(board: str, out: Path, scratch: Path) -> None:
    recipe = load_dataset(read_recipe(write_project(scratch, method="fedavg"))).recipe
    enrolment.create(fleet := FleetFolder(scratch / "fleet"), "127.0.0.1:9092", None, None)
    enrolment.add(fleet, board, board, scratch / "kit.tar.gz", None, None, recipe.models, offline=True)
    kit = install(scratch / "kit.tar.gz", scratch)
    wheels = sorted(kit.glob("wheels/*.whl"))
    print(
        f"{board}: {len(wheels)} wheels, {(scratch / 'kit.tar.gz').stat().st_size / 1e6:.0f} MB in all",
        flush=True,
    )
    check_first_boot(kit, out)

    settings = DeviceSettings(
        name=board,
        folder=scratch / "device",
        board=board,
        approved=list(map(str, kit.glob("pretrained/*"))),
        threads=1,
        progress_file=scratch / "progress",
        identity=board,
        consent=Consent(allow_clear=["train"]),
        data=scratch / "train.csv",
    )
    (scratch / "settings.json").write_text(settings.model_dump_json())
    source, began = find_model(recipe.models[0]), time.monotonic()
    weights = build_classifier(source, recipe.task, recipe.tune).weights()
    fields = {
        "verb": "train",
        "setup": ClientConfig.of(recipe, source.fingerprint).model_dump(),
        "turn": 0,
        "snapshot": None,
        "keep": [],
    }
    fields |= {"epochs": 1, "hold_out": False, "examples": "gold", "gold_weight": 1, "progress": 0}
    with ProcessGroup(out) as group:
        socket = group.scratch / "worker.sock"
        worker = group.start(
            board,
            [
                *python_on(board, kit, out),
                "-m",
                "fewfed.client.worker",
                str(scratch / "settings.json"),
                str(socket),
            ],
            {"PATH": os.environ["PATH"]},
        )
        until(lambda: socket.exists() or worker.poll() is not None, 1800)
        reply = Payload.from_bytes(relayed(socket, Payload(fields, {"weights": weights}).to_bytes(), 1800))
    if "error" in reply.fields or not np.isfinite(reply.arrays.get("delta", np.nan)).all():
        raise SystemExit(
            f"{board}: {reply.fields.get('error', 'the weights did not move')}. See {group.log(board)}."
        )
    count = reply.arrays["count"]
    print(
        f"{board}: a {PROCESSORS[board][0]} trained on {count:g} examples, "
        f"to a loss of {reply.arrays['loss'] / count:.3f}, in {time.monotonic() - began:.0f} s",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("boards", nargs="*", default=list(PROCESSORS))
    parser.add_argument("--out", type=Path, default=Path("runs/boards"))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    for board in arguments.boards:
        with tempfile.TemporaryDirectory(dir=out) as scratch:
            train_a_round(board, out, Path(scratch))
