"""What a device says that it can do, from which the server chooses its level and its leaders."""

import time

import numpy as np
import psutil

from fewfed.client.settings import DeviceSettings, default_threads

_ROWS, _WIDTH, _TRIES = 256, 768, 5


def capacity(settings: DeviceSettings) -> dict[str, float]:
    """Measured on a real device. An emulated one gives its board's, so that runs do not depend on a clock."""
    memory_bytes = psutil.virtual_memory().total if settings.real else settings.profile.memory_bytes
    flops_per_s = measured_flops_per_s(settings.threads) if settings.real else settings.profile.flops_per_s
    return {"memory_bytes": memory_bytes, "flops_per_s": flops_per_s}


def measured_flops_per_s(threads: int | None = None) -> float:
    """numpy takes every core, so its time counts as no less than its CPU time spread over `threads`."""
    rows, matrix, times_s = np.ones((_ROWS, _WIDTH), np.float32), np.ones((_WIDTH, _WIDTH), np.float32), []
    for _ in range(_TRIES):
        began, spent = time.perf_counter(), time.process_time()
        np.matmul(rows, matrix)
        wall_s, cpu_s = time.perf_counter() - began, time.process_time() - spent
        times_s.append(max(wall_s, cpu_s / (threads or default_threads())))
    return 2 * _ROWS * _WIDTH**2 / min(times_s)
