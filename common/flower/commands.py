"""What is specific to Flower 1.39: its environment, commands and internal message identity."""

import base64
import json
import ssl
import sys
import time
from contextlib import closing
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any, Literal

import grpc
import tomli_w
from flwr.app import Array, ArrayRecord, Message, Metadata, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fewfed.common.errors import RunError
from fewfed.common.files import reading, write_atomically

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_INTERNAL_GRPC_CONTROL_API": "0",  # a second control port, on every interface
}
# A reply is dropped once 180 s pass with no piece finished, and two go at once. So these need 12 kB/s.
SMALL_PIECES = {"FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE": str(2**20)}
CLIENT_APP = "fewfed.client.app:app"
# The files of a folder of credentials.
AUTHORITY, CERTIFICATE, KEY = "ca.crt", "server.crt", "server.key"
CONTROL_TOKEN, EXECUTOR_SECRET = "control.token", "executor.secret"
SECRET_BYTES = 32
TOKEN_FILE_FLAG = "--control-token-file="  # ours, and the SuperLink's first argument
MESSAGE_TYPE = "train"
LOOPBACK = "127.0.0.1"
WRONG_TIME, WRONG_NODE = "Invalid timestamp", "Invalid node ID"  # the SuperLink's words
_CONNECTION = "fewfed"
_ADAPTED = [sys.executable, "-m", "fewfed.common.flower.programs"]


def wrap(payload: bytes) -> RecordDict:
    """One array, since Flower makes a request for each."""
    array = Array(dtype="uint8", shape=(len(payload),), stype="fewfed.packet", data=payload)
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


def superlink_command(
    listen: str, control_port: int, credentials: Path, database: Path | None = None
) -> list[str]:
    return [
        *(*_ADAPTED, "server", "flower-superlink", f"{TOKEN_FILE_FLAG}{credentials / CONTROL_TOKEN}"),
        *_serving(control_port, credentials),
        *("--fleet-api-address", listen, "--enable-supernode-auth"),
        *([f"--database={database}"] if database else []),
        "--disable-runtime-dependency-installation",
    ]


def supernode_command(
    superlink: str, own_port: int, credentials: Path, authority: Path | None, key: Path | None
) -> list[str]:
    """`credentials` guard its own port. `authority` and `key` are for the SuperLink's."""
    return [
        *(*_ADAPTED, "device", "flower-supernode", *_serving(own_port, credentials)),
        *("--superlink", superlink),
        *(["--root-certificates", str(authority)] if authority else ["--insecure"]),
        *(["--auth-supernode-private-key", str(key)] if key else []),
    ]


def executor_command(side: Literal["server", "device"], port: int, credentials: Path) -> list[str]:
    return [
        *(*_ADAPTED, side, "flower-superexec", "--runtime-api-address", f"{LOOPBACK}:{port}"),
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


def control_command(*words: object) -> list[str]:
    """Of the `flwr` command line, on the connection that `write_connection` has set up."""
    return ["flwr", *map(str, words), _CONNECTION, "--format", "json"]


def write_connection(home: Path, control_port: int, authority: Path | None) -> None:
    address = f"{LOOPBACK}:{control_port}"
    security = {"root-certificates": str(authority)} if authority else {"insecure": True}
    connections = {"default": _CONNECTION, _CONNECTION: {"address": address, **security}}
    write_atomically(home / "config.toml", tomli_w.dumps({"superlink": connections}).encode())
    if token := _control_token(authority):
        login = {"authn-type": "oidc", "oidc-access-token": token, "oidc-refresh-token": token}
        stored = {
            f"flower.account-auth.{address}.{key}": base64.b64encode(value.encode()).decode()
            for key, value in login.items()
        }
        write_atomically(home / "credentials.yaml", json.dumps(stored).encode(), 0o600)


def register_node(control_port: int, authority: Path, public_key: str, timeout_s: float) -> int:
    """Returns the node's id. `flwr supernode register` would take seconds to start, for each key."""
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_ssh_public_key
    from flwr.proto.control_pb2 import RegisterNodeRequest, RegisterNodeResponse

    key = load_ssh_public_key(public_key.encode())
    request = RegisterNodeRequest(
        public_key=key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    headers = {"Content-Type": "application/protobuf"}
    if token := _control_token(authority):
        headers["Authorization"] = f"Bearer {token}"
    try:
        trust = ssl.create_default_context(cafile=authority)
        with closing(HTTPSConnection(LOOPBACK, control_port, timeout=timeout_s, context=trust)) as link:
            link.request("POST", "/v1/control/register-node", request.SerializeToString(), headers)
            body = (response := link.getresponse()).read()
    except (OSError, HTTPException) as error:
        raise RunError(f"The SuperLink on port {control_port} did not answer: {error}.") from None
    if response.status != 200:
        reason = f"{response.reason} {body.decode(errors='replace')}".strip()
        raise RunError(f"The SuperLink on port {control_port} refused a device's key: {reason}")
    return RegisterNodeResponse.FromString(body).node_id


def _control_token(authority: Path | None) -> str | None:
    """A SuperLink of ours has one beside its authority's certificate."""
    if authority is None or not (path := authority.with_name(CONTROL_TOKEN)).exists():
        return None
    with reading(path, "Restart `fewfed fleet up`, which writes a new one."):
        if len(bytes.fromhex(token := path.read_text("ascii"))) != SECRET_BYTES:
            raise ValueError
    return token


def write_app(folder: Path, ticket: str) -> Path:
    """A Flower app that only names our installed one. Every node is sent it."""
    components = {"serverapp": "fewfed.server.app:app", "clientapp": CLIENT_APP}
    project = {"name": "fewfed-launcher", "version": "1.0.0", "description": "Runs fewfed", "license": "MIT"}
    settings = {"publisher": "fewfed", "components": components, "config": {"ticket": ticket}}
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
