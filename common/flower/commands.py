"""The command lines and the environment of Flower's programs."""

import os
import sys
import sysconfig
from pathlib import Path

# A reply is dropped once 180 s pass with no piece finished, and two go at once. So these need 12 kB/s.
SMALL_PIECES = {"FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE": str(2**20)}
CLIENT_APP = "fewfed.client.app:app"
# The files of a folder of credentials.
AUTHORITY, CERTIFICATE, KEY = "ca.crt", "server.crt", "server.key"
CONTROL_TOKEN, EXECUTOR_SECRET = "control.token", "executor.secret"
TOKEN_FILE_FLAG = "--control-token-file="  # ours, and the SuperLink's first argument
EXECUTOR_FOLLOWS = "--"  # in a SuperNode's arguments
LOOPBACK = "127.0.0.1"
_ADAPTED = [sys.executable, "-m", "fewfed.common.flower.programs"]


def environment(home: Path) -> dict[str, str]:
    return {
        **os.environ,
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_INTERNAL_GRPC_CONTROL_API": "0",  # a second control port, on every interface
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
        # Flower starts its own children by bare name.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]),
        "no_proxy": LOOPBACK,
        "NO_PROXY": LOOPBACK,
    }


def superlink_command(
    listen: str, control_port: int, credentials: Path, database: Path | None = None
) -> list[str]:
    return [
        *(*_ADAPTED, "flower-superlink", f"{TOKEN_FILE_FLAG}{credentials / CONTROL_TOKEN}"),
        *_serving(control_port, credentials),
        *("--fleet-api-address", listen, "--enable-supernode-auth"),
        *([f"--database={database}"] if database else []),
        "--disable-runtime-dependency-installation",
    ]


def supernode_command(
    superlink: str, own_port: int, credentials: Path, authority: Path | None, key: Path | None
) -> list[str]:
    """With its executor. `credentials` guard its own port. `authority` and `key` are for the SuperLink's."""
    return [
        *(*_ADAPTED, "flower-supernode", *_serving(own_port, credentials)),
        *("--superlink", superlink),
        *(["--root-certificates", str(authority)] if authority else ["--insecure"]),
        *(["--auth-supernode-private-key", str(key)] if key else []),
        *(EXECUTOR_FOLLOWS, *_executor(own_port, credentials)),
    ]


def executor_command(port: int, credentials: Path) -> list[str]:
    """The SuperLink's."""
    return [*_ADAPTED, *_executor(port, credentials)]


def _executor(port: int, credentials: Path) -> list[str]:
    return [
        *("flower-superexec", "--runtime-api-address", f"{LOOPBACK}:{port}"),
        f"--root-certificates={credentials / AUTHORITY}",
        f"--superexec-auth-secret-file={credentials / EXECUTOR_SECRET}",
    ]


def _serving(port: int, credentials: Path) -> list[str]:
    """We start the SuperExec: Flower's own would take no secret, and not be restarted if it died."""
    files = {
        "ssl-ca-certfile": AUTHORITY,
        "ssl-certfile": CERTIFICATE,
        "ssl-keyfile": KEY,
        "superexec-auth-secret-file": EXECUTOR_SECRET,
    }
    return [
        *("--isolation", "process", "--host", LOOPBACK, "--port", str(port)),
        *(f"--{flag}={credentials / name}" for flag, name in files.items()),
    ]
