"""What can be checked of a kit with no board: `python -m benchmarks.boards [BOARD]...`, on Debian 12 for
x86-64.

Each board's pins are fetched as aarch64 wheels, in a real offline kit. That kit's worker then trains a round
under qemu, as the board's own processor. It needs qemu-user-static, and about 3 GB in runs/boards.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from fewfed.client.settings import DeviceSettings
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.models.source import find_model
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.worker_socket import relayed
from fewfed.common.recipe.reading import read_recipe
from fewfed.deploy.fleet import enrolment
from fewfed.deploy.processes.group import ProcessGroup
from fewfed.deploy.simulation.tiny import write_project
from fewfed.deploy.workflows.dataset import load_dataset
from fewfed.server.fleet.folder import FleetFolder
from tests.rig import until

PROCESSORS = {"pi4": "cortex-a72", "tx2": "cortex-a57"}  # the Pi 5 and the Orin share the Pi 4's pins
_ARM_PACKAGES = ["python3.11", "libstdc++6", "libgomp1"]
_CLOUD_INIT_NEEDS = ["configobj", "jsonpatch", "jsonschema", "oauthlib", "pyserial", "netifaces-plus"]


def unpack_debian(folder: Path, architecture: str, *apt_words: str) -> Path:
    """Packages for any architecture, into a folder, with apt's state beside it and no root."""
    if not (folder / "done").exists():
        for part in ("lists/partial", "archives/partial"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / "status").touch()
        options = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "Debug::NoLocking": 1,
        }
        options |= {
            "Dir::State::lists": folder / "lists",
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder,
        }
        apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in options.items())]
        subprocess.run([*apt, "update"], check=False)  # a source may lack the architecture
        subprocess.run([*apt, *apt_words], check=True, cwd=folder / "archives")
        for package in folder.glob("archives/*.deb"):
            subprocess.run(["dpkg", "-x", package, folder / "root"], check=True)
        (folder / "done").touch()
    return folder / "root"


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
    enrolment.add(fleet, board, board, scratch / "kit.tar.gz", None, None, [recipe.model], offline=True)
    with tarfile.open(scratch / "kit.tar.gz") as archive:
        archive.extractall(scratch, filter="data")
    kit, site = scratch / "fewfed-kit", scratch / "site"
    wheels = sorted(kit.glob("wheels/*.whl"))
    print(
        f"{board}: {len(wheels)} wheels, {(scratch / 'kit.tar.gz').stat().st_size / 1e6:.0f} MB in all",
        flush=True,
    )
    for wheel in wheels:
        shutil.unpack_archive(wheel, site, "zip")
    check_first_boot(kit, out)

    root = unpack_debian(
        out / "arm64", "arm64", "install", "-y", "--download-only", "--no-install-recommends", *_ARM_PACKAGES
    )
    settings = DeviceSettings(
        name=board,
        folder=scratch / "device",
        board=board,
        approved=list(map(str, kit.glob("pretrained/*"))),
        threads=1,
        progress_file=scratch / "progress",
        identity=board,
        data=scratch / "train.csv",
    )
    (scratch / "settings.json").write_text(settings.model_dump_json())
    source, began = find_model(recipe.model), time.monotonic()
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
        qemu = [
            "qemu-aarch64-static",
            "-cpu",
            PROCESSORS[board],
            "-L",
            str(root),
            str(root / "usr/bin/python3.11"),
        ]
        variables = {
            "PYTHONPATH": f"{kit / 'code'}:{site}",
            "PYTHONHOME": str(root / "usr"),
            "HOME": str(scratch),
        }
        socket = group.scratch / "worker.sock"
        worker = group.start(
            board,
            [*qemu, "-m", "fewfed.client.worker", str(scratch / "settings.json"), str(socket)],
            variables,
        )
        until(lambda: socket.exists() or worker.poll() is not None, 1800)
        reply = Payload.from_bytes(relayed(socket, Payload(fields, {"weights": weights}).to_bytes(), 1800))
    if "error" in reply.fields or not reply.finite or "delta" not in reply.arrays:
        raise SystemExit(
            f"{board}: {reply.fields.get('error', 'the weights did not move')}. See {group.log(board)}."
        )
    count = reply.arrays["count"]
    print(
        f"{board}: a {PROCESSORS[board]} trained on {count:g} examples, "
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
