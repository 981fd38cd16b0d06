"""A user's machine, for checking installs and upgrades: a folder outside the checkout, and a shell.

Set UV_TORCH_BACKEND=cpu, or its environments get torch with gigabytes of CUDA.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from fewfed.common.flower.commands import LOOPBACK
from fewfed.deploy.processes.group import ProcessGroup, reserve_port
from tests.rig import until

CHECKOUT = Path(__file__).resolve().parents[1]
_LEFT_OUT = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # uv compiles nothing, so the first import must


class Machine:
    def __init__(self, stack: ExitStack, logs: Path) -> None:
        logs.mkdir(parents=True, exist_ok=True)
        for log in logs.glob("*.log"):
            log.unlink()
        self.group, self.failed = stack.enter_context(ProcessGroup(logs.resolve())), 0
        self.home = self.folder = self.group.scratch
        self.address, self.control_port = f"{LOOPBACK}:{reserve_port(stack)}", reserve_port(stack)
        self.variables = {key: value for key, value in os.environ.items() if key not in _LEFT_OUT} | {
            "PATH": f"{self.home}/.venv/bin:{Path(sys.executable).resolve().parent}:{os.defpath}",
            "FEWFED_CACHE": str(logs.resolve().parent / "graphs"),
        }

    def install(self, what: str, environment: str = ".venv") -> None:
        """With uv, for speed, into an environment that starts with pip alone."""
        uv, place = f"{sys.executable} -m uv --quiet", self.home / environment
        if not place.exists():
            self.run(f"{uv} venv --seed --python {sys.executable} {place}")
        self.run(f"{uv} pip install --python {place} {what}")

    def run(self, line: str, status: int = 0) -> str:
        """Standard output or, from a command that should fail, standard error."""
        done = subprocess.run(
            line, shell=True, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        with self.group.log("commands").open("a") as log:
            log.write(f"$ {line}\n{done.stderr}{done.stdout}\n")
        if done.returncode != status:
            sys.exit(f"`{line}` ended with status {done.returncode}:\n{done.stderr}{done.stdout}")
        return done.stderr if status else done.stdout

    def start(self, name: str, line: str, ready: str) -> str:
        """Leave a command running. This gives the first of its output that matches `ready`."""
        log = self.group.log(name)
        skipped = len(log.read_text()) if log.exists() else 0
        self.group.start(name, ["sh", "-c", f'cd "$0" && exec {line}', str(self.folder)], self.variables)

        def found() -> list[str]:
            self.group.require_running([name])
            return re.findall(ready, log.read_text()[skipped:])

        until(found)
        return found()[0]

    def check(self, holds: object, claim: str) -> None:
        self.failed += not holds
        print(f"{'ok' if holds else 'FAILED':<8}{claim}", flush=True)
