"""What a device says that it can do, from which the server chooses its level and its leaders."""

import time

import psutil
import torch

from fewfed.client.settings import DeviceSettings

_ROWS, _WIDTH, _TRIES = 256, 768, 5


def capacity(settings: DeviceSettings) -> dict[str, float]:
    """Measured on a real device. An emulated one gives its board's, so that runs do not depend on a clock."""
    if settings.real:
        return {"memory_bytes": psutil.virtual_memory().total, "flops_per_s": measured_flops_per_s()}
    return {"memory_bytes": settings.profile.memory_bytes, "flops_per_s": settings.profile.flops_per_s}


def measured_flops_per_s() -> float:
    rows, matrix, times_s = torch.ones(_ROWS, _WIDTH), torch.ones(_WIDTH, _WIDTH), []
    for _ in range(_TRIES):
        began = time.perf_counter()
        torch.mm(rows, matrix)
        times_s.append(time.perf_counter() - began)
    return 2 * _ROWS * _WIDTH**2 / min(times_s)


def default_threads() -> int:
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 4
    return min(4, usable, psutil.cpu_count(logical=False) or 1)
