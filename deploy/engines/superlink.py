"""Real devices, behind a SuperLink that the operator runs on this machine."""

import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewfed.common import flower
from fewfed.common.errors import InputError
from fewfed.deploy.engines.processes import ProcessGroup
from fewfed.deploy.engines.running import environment, follow, listening, submit, wait
from fewfed.server.folder import RunFolder

_STOP_S = 30


@dataclass(frozen=True)
class SuperLink:
    control_port: int  # on loopback, since the ServerApp shares the run folder with us
    authority: Path | None
    devices: int  # to wait for

    def check(self) -> None:
        if not listening(self.control_port):
            raise InputError(
                f"No SuperLink listens on port {self.control_port} of this machine. Start "
                "flower-superlink, and give --superlink its --port, not the port that devices dial."
            )

    def run(self, folder: RunFolder) -> None:
        with ProcessGroup(folder.logs) as group:
            home, control = group.scratch / "server", f"{flower.LOOPBACK}:{self.control_port}"
            run_id = submit(flower.submit_command(home, control, folder.path, self.authority), group, home)
            try:
                wait(
                    folder.server_pid.exists, group, "the ServerApp, which needs fewfed beside the SuperLink,"
                )
                follow(folder, group, [], "See the SuperLink's log.")
            except KeyboardInterrupt:
                with suppress(subprocess.TimeoutExpired):
                    group.start("stop", flower.stop_command(run_id), environment(home)).wait(_STOP_S)
                raise
