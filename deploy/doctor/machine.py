"""The result of a check, and the checks of this machine alone."""

import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import psutil

from fewfed.client.meters.health import Health
from fewfed.client.meters.sensors import board_of, find_sensor
from fewfed.common.models.source import has_torch

_LIGHT_MEMORY_BYTES, _TORCH_MEMORY_BYTES, _TEXT_MEMORY_BYTES = 0.38e9, 0.9e9, 1.7e9
_LEAST_DISK_BYTES = 1e9
_EARLIEST = datetime(2026, 12, 1, tzinfo=UTC)  # a board with no clock of its own starts long before this
SET_CLOCK = "Set the clock: sudo timedatectl set-ntp true. A site with no internet needs its own time server."
_TORCH_PROBE = """
import torch
from fewfed.client.settings import default_threads
torch.set_num_threads(default_threads())
torch.nn.TransformerEncoderLayer(32, 2, 64)(torch.ones(4, 1, 32)).sum().backward()
print(f"{torch.__version__} trains")
"""
_RUNTIME_PROBE = """
from fewfed.client.meters.capacity import measured_flops_per_s
from fewfed.common.backends.onnx.session import onnxruntime
print(f"{onnxruntime.__version__} loads; {measured_flops_per_s() / 1e9:.0f} GFLOP/s on the CPU")
"""
_CRASHING = {"torch": "2.4.0, 2.6.0 and 2.10.0", "onnxruntime": "1.21.0"}


@dataclass(frozen=True)
class Finding:
    check: str
    found: str
    state: Literal["ok", "note", "fault"] = "ok"
    remedy: str | None = None


def note(check: str, found: str, remedy: str | None = None) -> Finding:
    return Finding(check, found, "note", remedy)


def fault(check: str, found: str, remedy: str | None = None) -> Finding:
    return Finding(check, found, "fault", remedy)


def fault_unless(sound: bool, check: str, found: str, remedy: str) -> Finding:
    return Finding(check, found) if sound else fault(check, found, remedy)


def machine_findings(folder: Path, system: Path = Path("/"), board: str | None = None) -> Iterator[Finding]:
    yield Finding("Python", f"{platform.python_version()} on {platform.machine()}")
    board, (library, release) = board_of(system) or board, platform.libc_ver()
    needed = (2, 27) if board == "tx2" else (2, 28)
    modern = library == "glibc" and tuple(map(int, release.split(".")[:2])) >= needed
    found = f"{library} {release}".strip() or "not glibc"
    remedy = "torch and ONNX Runtime need glibc 2.28. Use a newer system or, on a TX2, its kit."
    yield fault_unless(modern or sys.platform != "linux", "C library", found, remedy)
    if board in ("tx2", "orin"):
        yield note("board", f"{board}: fewfed runs on its CPU, since its GPU's torch is for an older Python")
    yield from library_findings()
    yield from room_findings(folder)
    now = datetime.now(UTC)
    yield fault_unless(now > _EARLIEST, "clock", f"{now:%Y-%m-%d %H:%M:%S} UTC", SET_CLOCK)
    yield _sensor_finding(system)
    if throttling := Health.of(system).throttling:
        yield note("throttling", ", ".join(throttling), "Use the board's own power supply, and cool it.")


def library_findings() -> Iterator[Finding]:
    yield library_finding("onnxruntime", [sys.executable, "-c", _RUNTIME_PROBE])
    if has_torch():
        yield library_finding("torch", [sys.executable, "-c", _TORCH_PROBE])
    else:
        yield Finding("torch", "none: this is a light device, which cannot train by gradients")


def room_findings(folder: Path) -> Iterator[Finding]:
    yield memory_finding(psutil.virtual_memory().total, light=not has_torch())
    free, remedy = shutil.disk_usage(folder).free, "Free some room. A device's cache/ is safe to delete."
    yield fault_unless(free >= _LEAST_DISK_BYTES, "disk", f"{free / 1e9:.1f} GB free", remedy)


def memory_finding(total: float, *, light: bool) -> Finding:
    found = f"{total / 1e9:.1f} GB"
    if light:
        remedy = "A light device needs a board of 512 MB, with little of it set aside for the GPU."
        return fault_unless(total >= _LIGHT_MEMORY_BYTES, "memory", found, remedy)
    found += ", too little for roberta-base at full depth" * (total < _TEXT_MEMORY_BYTES)
    remedy = "With torch, a device needs 1 GB. Use a larger board, or a kit from `fewfed fleet add --light`."
    return fault_unless(total >= _TORCH_MEMORY_BYTES, "memory", found, remedy)


def library_finding(name: str, command: Sequence[str]) -> Finding:
    """In a child, since an illegal instruction cannot be caught."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    except subprocess.TimeoutExpired:
        return fault(name, "no answer in five minutes", "Stop whatever is using the memory, and try again.")
    if done.returncode == -signal.SIGILL:
        known = f"On a Pi 4 or a TX2, that is known of {_CRASHING[name]}."
        remedy = f"{known} Install the board's kit, which pins another."
        return fault(name, "it died of an illegal instruction", remedy)
    last = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    remedy = "Install it again, with the kit's installer or `make setup`."
    return fault_unless(not done.returncode, name, last or f"status {done.returncode}", remedy)


def _sensor_finding(system: Path) -> Finding:
    if (sensor := find_sensor(system)) is None:
        how = "put an INA219 or INA226 in the supply line and bind its driver: docs/meters.md"
        return note("sensor", "none, so energy is modelled", f"To measure it, {how}.")
    try:
        sensor.read()
    except (OSError, ValueError) as error:
        found = f"unreadable, so energy is modelled: {error}"
        return note("sensor", found, f"To measure it, {sensor.remedy}.")
    found = f"{sensor.source}, on {sensor.coverage}"
    return note("sensor", found, sensor.doubt) if sensor.doubt else Finding("sensor", found)
