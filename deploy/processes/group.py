"""Child processes that cannot outlive this one: starting them, waiting for them and restarting them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from shutil import rmtree
from typing import Self

import psutil

from fewfed.common.errors import RunError
from fewfed.common.flower import commands as flower

# The keeper leads the group. Its input closes when we die, even by SIGKILL, and it then kills the group.
_KEEPER = ["sh", "-c", 'read -r _; rm -rf -- "$0"; kill -s KILL 0']
_START_S, _EXIT_S = 300, 10
_RESTART_S = 10  # at the soonest, after the last start
_STREAK, _LATER_RESTART_S = 8, 60  # a revoked device would otherwise keep a core busy
_LOG_BYTES = 1_000_000


class ProcessGroup:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self.scratch = Path(tempfile.mkdtemp(prefix="fewfed-"))  # private, and short enough for sockets
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self._keeper = subprocess.Popen([*_KEEPER, self.scratch], stdin=subprocess.PIPE, process_group=0)

    def start(
        self, name: str, command: Sequence[str], environment: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        with self.log(name).open("ab") as log:
            self.children[name] = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.scratch,
                env=environment,
                process_group=self._keeper.pid,
            )
        return self.children[name]

    def wait(self, ready: Callable[[], bool], what: str) -> None:
        give_up = time.monotonic() + _START_S
        while not ready():
            self.require_running(self.children)
            if time.monotonic() > give_up:
                raise RunError(f"Gave up waiting for {what} to start after {_START_S} s.")
            time.sleep(0.1)

    def require_running(self, names: Iterable[str]) -> None:
        for name in names:
            if (status := self.children[name].poll()) is not None:
                raise RunError(f"The process {name} ended with status {status}. See {self.log(name)}.")

    def stop(self, name: str) -> None:
        """Politely at first: a SuperNode that signs off can sign on again at once."""
        child, descendants = self.children[name], _descendants([self.children[name]])
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_S)
        child.kill()
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """All that they keep is written atomically, so there is nothing to wind down."""
        members = _descendants(self.children.values())
        os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.communicate()
        for child in self.children.values():
            child.wait()
        give_up = time.monotonic() + _EXIT_S
        while any(alive(member.pid) for member in members) and time.monotonic() < give_up:
            time.sleep(0.02)
        rmtree(self.scratch, ignore_errors=True)


def _descendants(children: Iterable[subprocess.Popen[bytes]]) -> list[psutil.Process]:
    found = []
    for child in children:
        with suppress(psutil.NoSuchProcess):
            found += psutil.Process(child.pid).children(recursive=True) if child.poll() is None else []
    return found


def alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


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


class Supervisor:
    def __init__(self, group: ProcessGroup, variables: Mapping[str, str], say: Callable[[str], None]) -> None:
        self._group, self._variables, self._say = group, variables, say
        self._commands: dict[str, Sequence[str]] = {}
        self._started: dict[str, float] = {}
        self._streaks: Counter[str] = Counter()  # of short lives

    def start(self, name: str, command: Sequence[str]) -> None:
        self._commands[name], self._started[name] = command, time.monotonic()
        self._group.start(name, command, self._variables)

    def stop(self, name: str) -> None:
        if name in self._commands:
            self._group.stop(name)

    def look(self) -> None:
        """Restart whatever has ended."""
        for name, command in self._commands.items():
            status, log = self._group.children[name].poll(), self._group.log(name)
            with suppress(OSError):
                if log.stat().st_size > _LOG_BYTES:
                    shutil.copyfile(log, log.with_suffix(".old"))
                    os.truncate(log, 0)
            age_s = time.monotonic() - self._started[name]
            pause_s = _RESTART_S if self._streaks[name] < _STREAK else _LATER_RESTART_S
            if status is not None and age_s > pause_s:
                self._streaks[name] = self._streaks[name] + 1 if age_s < 2 * _LATER_RESTART_S else 0
                self._say(f"The {name} ended with status {status}, and is restarted. See {log}.")
                self.start(name, command)
