"""What a device says that it can do, from which the server chooses its level and its leaders."""

import time

import psutil
import torch

from fewfed.client.settings import DeviceSettings
from fewfed.common.boards import BOARDS

_ROWS, _WIDTH, _TRIES = 256, 768, 5


def capacity(settings: DeviceSettings) -> dict[str, float]:
    """Measured on a real device. An emulated one gives its board's, so that runs do not depend on a clock."""
    if settings.own is None:
        board = BOARDS[settings.board]
        return {"memory_bytes": board.memory_bytes, "flops_per_s": board.flops_per_s}
    rows, matrix, times_s = torch.ones(_ROWS, _WIDTH), torch.ones(_WIDTH, _WIDTH), []
    for _ in range(_TRIES):
        began = time.perf_counter()
        torch.mm(rows, matrix)
        times_s.append(time.perf_counter() - began)
    return {
        "memory_bytes": psutil.virtual_memory().total,
        "flops_per_s": 2 * _ROWS * _WIDTH**2 / min(times_s),
    }
