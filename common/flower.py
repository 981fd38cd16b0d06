"""What is specific to Flower 1.39: its environment, commands and internal message identity."""

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc
import tomli_w
from flwr.app import Array, ArrayRecord, Message, Metadata, RecordDict
from flwr.supercore.task_identity import TaskIdentity

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
MESSAGE_TYPE = "train"
LOOPBACK = "127.0.0.1"
WRONG_TIME, WRONG_NODE = "Invalid timestamp", "Invalid node ID"  # the SuperLink's words
_CONNECTION = "fewfed"
_ADAPTED = [sys.executable, "-m", "fewfed.common.supernode"]


def wrap(packet: bytes) -> RecordDict:
    """One array, since Flower makes a request for each."""
    array = Array(dtype="uint8", shape=(len(packet),), stype="fewfed.packet", data=packet)
    return RecordDict({"fewfed": ArrayRecord({"packet": array})})


def unwrap(content: RecordDict) -> bytes:
    """Empties `content`. Flower's records refer to themselves, and would hold the bytes until collected."""
    return content.array_records["fewfed"].pop("packet").data


def act_as_server() -> None:
    """Allow messages to be made outside a ServerApp's process."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


def with_id(message: Message, message_id: str) -> Message:
    """`message` as a SuperLink would deliver it, with its time to live starting now."""
    sent = message.metadata
    route = sent.run_id, message_id, sent.src_node_id, sent.dst_node_id
    metadata = Metadata(*route, "", sent.group_id, time.time(), sent.ttl, sent.message_type)
    return Message(message.content, metadata=metadata)  # type: ignore[call-overload]


def superlink_command(listen: str, control_port: int, secured: Path | None = None) -> list[str]:
    """`secured` is a fleet's folder. We start the SuperExec, which would otherwise be out of reach."""
    files = {
        "ssl-ca-certfile": "ca.crt",
        "ssl-certfile": "server.crt",
        "ssl-keyfile": "server.key",
        "database": "state.db",
    }
    security = (
        ["--enable-supernode-auth", *(f"--{flag}={secured / name}" for flag, name in files.items())]
        if secured
        else ["--insecure"]
    )
    return [
        *("flower-superlink", *security, "--isolation", "process"),
        *("--fleet-api-address", listen, "--host", LOOPBACK, "--port", str(control_port)),
        "--disable-runtime-dependency-installation",
    ]


def superexec_command(port: int, authority: Path | None = None) -> list[str]:
    return ["flower-superexec", *_trusting(authority), "--runtime-api-address", f"{LOOPBACK}:{port}"]


def node_executor_command(port: int) -> list[str]:
    return [*_ADAPTED, *superexec_command(port)]


def supernode_command(
    superlink: str, own_port: int, authority: Path | None = None, key: Path | None = None
) -> list[str]:
    """Its SuperExec is ours to start, since Flower would not restart one that died."""
    return [
        *(*_ADAPTED, "flower-supernode", *_trusting(authority), "--isolation", "process"),
        *(["--auth-supernode-private-key", str(key)] if key else []),
        *("--superlink", superlink, "--host", LOOPBACK, "--port", str(own_port)),
    ]


def control_command(*words: object) -> list[str]:
    """Of the `flwr` command line, on the connection that `write_connection` has set up."""
    return ["flwr", *map(str, words), _CONNECTION, "--format", "json"]


def write_connection(home: Path, control_port: int, authority: Path | None) -> None:
    security = {"root-certificates": str(authority)} if authority else {"insecure": True}
    connections = {"default": _CONNECTION, _CONNECTION: {"address": f"{LOOPBACK}:{control_port}", **security}}
    home.mkdir(parents=True, exist_ok=True)
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": connections}), "utf-8")


def write_app(folder: Path, config: Mapping[str, str | int]) -> Path:
    """A Flower app that only names our installed one."""
    components = {"serverapp": "fewfed.server.app:app", "clientapp": "fewfed.client.app:app"}
    project = {"name": "fewfed-launcher", "version": "1.0.0", "description": "Runs fewfed", "license": "MIT"}
    settings = {"publisher": "fewfed", "components": components, "config": config}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(
        tomli_w.dumps({"project": project, "tool": {"flwr": {"app": settings}}}), "utf-8"
    )
    return folder


def refusal(address: str, authority: Path, key: Path, timeout_s: float) -> str:
    """Why the SuperLink refuses a signed request that asks for nothing. It checks the time before the key."""
    from cryptography.hazmat.primitives.serialization import load_ssh_private_key
    from flwr.client.grpc_rere_client.node_auth_client_interceptor import NodeAuthClientInterceptor
    from flwr.proto.fleet_pb2_grpc import FleetStub
    from flwr.proto.run_pb2 import GetRunRequest

    private: Any = load_ssh_private_key(key.read_bytes(), None)
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(authority.read_bytes())) as channel:
        signed = grpc.intercept_channel(channel, NodeAuthClientInterceptor(private, private.public_key()))
        try:
            FleetStub(signed).GetRun(GetRunRequest(), timeout=timeout_s)
        except grpc.RpcError as error:
            return str(error.details())
    return ""


def _trusting(authority: Path | None) -> list[str]:
    return ["--root-certificates", str(authority)] if authority else ["--insecure"]
