"""Engine `ray`: Flower's simulation engine, in a process of its own, on this machine or a Ray cluster."""

import os
import secrets
import sys
from importlib.util import find_spec

from fewfed.common.errors import InputError
from fewfed.common.files import write_atomically
from fewfed.deploy.engines.engine import Engine, follow
from fewfed.deploy.processes.group import ProcessGroup, environment
from fewfed.deploy.workflows.dataset import Dataset
from fewfed.server.run.folder import RunFolder
from fewfed.server.run.job import Job
from fewfed.server.run.models import Models


class Ray(Engine):
    name, window = "ray", 256

    def check(self, dataset: Dataset, models: Models) -> None:
        if find_spec("ray") is None:
            raise InputError('Engine ray is an extra. In the checkout, run: pip install ".[ray]"')

    def run(self, folder: RunFolder, job: Job, models: Models) -> None:
        with ProcessGroup(folder.logs) as group:
            # Unless it finds this file in its home, Ray asks cloud metadata services where it is.
            (group.scratch / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
            private = {"HOME": str(group.scratch), "RAY_USAGE_STATS_ENABLED": "0"}
            if "RAY_ADDRESS" not in os.environ:  # a cluster of our own, on loopback
                write_atomically(token := group.scratch / "ray.token", secrets.token_hex(32).encode(), 0o600)
                private |= {
                    "RAY_AUTH_MODE": "token",
                    "RAY_AUTH_TOKEN_PATH": str(token),
                    "RAY_ADDRESS": "local",
                    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                    "RAY_TMPDIR": str(group.scratch),
                    # Ray's metrics take no token and have no switch. It goes on without a port to bind.
                    "AUTOSCALER_METRIC_PORT": "-1",
                    "DASHBOARD_METRIC_PORT": "-1",
                }
            command = [sys.executable, "-m", "fewfed.deploy.engines.ray_process", str(folder.path)]
            group.start("ray", command, environment(group.scratch) | private)
            group.wait(folder.server_pid.exists, "Ray")
            follow(folder, group, [], f"See {group.log('ray')}.")
