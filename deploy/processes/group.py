"""A group of child processes that cannot outlive this one."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from typing import Self

import psutil

from fewfed.common.errors import RunError

# The keeper leads the group. Its input closes when we die, even by SIGKILL, and it then kills the group.
_KEEPER = ["sh", "-c", 'read -r _; rm -rf -- "$0"; kill -s KILL 0']
_START_S, _EXIT_S = 300, 10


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
