"""The memory of one device's processes, sampled while a command runs. Linux only."""

import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from fewfed.deploy.processes.group import alive

# By a word of their command. A SuperNode forks its executor, which forks a process for each message.
_PARTS = {"fewfed.client.worker": "worker", "flower-supernode": "Flower"}


def peak_bytes(command: Sequence[str | Path]) -> dict[str, int]:
    """Each part's proportional set size when their sum was largest. The command must start one device."""
    child, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), {}
    while child.poll() is None:
        with suppress(
            psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError
        ):  # a process ended while it was read
            sizes = _sizes(psutil.Process(child.pid).children(recursive=True))
            peak = max(peak, sizes, key=lambda each: sum(each.values()))
        time.sleep(1)
    if child.returncode:
        raise SystemExit(f"{command[0]} ended with status {child.returncode}.")
    return peak


def _sizes(processes: Sequence[psutil.Process]) -> dict[str, int]:
    """The kernel would divide a library among all of this machine's processes. On a board the device is
    alone, so each mapped file counts once, and in full.
    """
    sizes, files = dict.fromkeys(_PARTS.values(), 0), dict[str, int]()
    for process in (each for each in processes if alive(each.pid)):
        for part in (part for word, part in _PARTS.items() if word in process.cmdline()):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            sizes[part] += sum(1024 * int(size) for size in re.findall(r"Pss_Anon: +(\d+)", rollup))
            for mapped in process.memory_maps():
                files[mapped.path] = max(files.get(mapped.path, 0), mapped.rss - mapped.anonymous)
    return sizes | {"mapped files": sum(files.values())}
