"""What our processes start with."""

import socket
import sys
from contextlib import ExitStack
from pathlib import Path

from fewfed.common.flower import commands as flower


def worker_command(settings_file: Path, socket_file: Path) -> list[str]:
    return [sys.executable, "-m", "fewfed.client.worker", str(settings_file), str(socket_file)]


def environment(home: Path) -> dict[str, str]:
    return flower.environment(home) | {
        "OMP_WAIT_POLICY": "PASSIVE",  # workers share cores, so idle threads must not spin
        "MALLOC_ARENA_MAX": "1",
        "MALLOC_MMAP_THRESHOLD_": str(2**21),  # or freed activations stay resident
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONUNBUFFERED": "1",
    }


def reserve_port(reservations: ExitStack) -> int:
    """A bound socket that never listens keeps its port from other runs, yet lets our server share it."""
    held = reservations.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind((flower.LOOPBACK, 0))
    port = held.getsockname()[1]
    if sys.platform != "linux":  # only Linux allows the sharing
        held.close()
    return port
