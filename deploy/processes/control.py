"""A SuperLink on this machine, through the `flwr` command line."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fewfed.common.errors import RunError
from fewfed.common.flower import commands as flower
from fewfed.deploy.processes.running import environment, listening
from fewfed.server.handover import Handover

_PATIENCE_S = 120


@dataclass(frozen=True)
class Control:
    port: int
    authority: Path | None = None

    @property
    def is_up(self) -> bool:
        return listening(self.port)

    def call(self, *words: object) -> dict[str, Any]:
        """`flwr` can exit 0 when it is refused, so read what it printed."""
        with tempfile.TemporaryDirectory(prefix="fewfed-") as home:
            flower.write_connection(Path(home), self.port, self.authority)
            try:
                done = subprocess.run(
                    flower.control_command(*words),
                    env=environment(Path(home)),
                    cwd=home,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=_PATIENCE_S,
                )
                answer = json.loads(done.stdout, strict=False)
            except subprocess.TimeoutExpired:
                answer = {"error-message": f"no answer within {_PATIENCE_S} s"}
            except ValueError:
                answer = {"error-message": (done.stderr + done.stdout)[-500:]}
        if not answer.get("success"):
            reason = " ".join(str(answer.get("error-message")).split())
            raise RunError(f"The SuperLink on port {self.port} refused `flwr {words[0]}`: {reason}")
        return answer

    def register(self, public_key: str) -> int:
        """Let the holder of that key join. Returns its node's id."""
        assert self.authority
        return flower.register_node(self.port, self.authority, public_key, _PATIENCE_S)

    def submit(self, **paths: str) -> str:
        """Start our ServerApp, which ends with this process. Returns the run's id."""
        ticket = Handover(launcher=os.getpid(), **paths).leave()
        with tempfile.TemporaryDirectory(prefix="fewfed-") as scratch:
            return str(self.call("run", flower.write_app(Path(scratch) / "app", ticket))["run-id"])
