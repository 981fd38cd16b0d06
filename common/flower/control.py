"""A SuperLink on this machine, through its Control API."""

import base64
import json
import socket
import ssl
import subprocess
import tempfile
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

import grpc
import tomli_w
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_ssh_private_key,
    load_ssh_public_key,
)
from flwr.client.grpc_rere_client.node_auth_client_interceptor import NodeAuthClientInterceptor
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.run_pb2 import GetRunRequest

from fewfed.common.errors import RunError
from fewfed.common.files import write_atomically
from fewfed.common.flower.commands import CLIENT_APP, LOOPBACK, environment
from fewfed.common.flower.credentials import control_token

_CONNECTION = "fewfed"
_PATIENCE_S = 120
WRONG_TIME, WRONG_NODE = "Invalid timestamp", "Invalid node ID"  # the SuperLink's words


@dataclass(frozen=True)
class Control:
    port: int
    authority: Path | None = None

    @property
    def is_up(self) -> bool:
        return listening(self.port)

    def submit(self, ticket: str) -> str:
        """Start our ServerApp. Returns the run's id."""
        with tempfile.TemporaryDirectory(prefix="fewfed-") as scratch:
            return str(self.call("run", write_app(Path(scratch) / "app", ticket))["run-id"])

    def stop(self, run_id: str) -> None:
        self.call("stop", run_id)

    def nodes(self) -> set[int]:
        return {int(node["node-id"]) for node in self.call("supernode", "list")["nodes"]}

    def unregister(self, node: int) -> None:
        self.call("supernode", "unregister", node)

    def register(self, public_key: str) -> int:
        """Returns the node's id. `flwr supernode register` would take seconds to start, for each key."""
        from flwr.proto.control_pb2 import RegisterNodeRequest, RegisterNodeResponse

        key = load_ssh_public_key(public_key.encode())
        request = RegisterNodeRequest(
            public_key=key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        )
        headers = {"Content-Type": "application/protobuf"}
        if token := control_token(self.authority):
            headers["Authorization"] = f"Bearer {token}"
        try:
            trust = ssl.create_default_context(cafile=self.authority)
            with closing(HTTPSConnection(LOOPBACK, self.port, timeout=_PATIENCE_S, context=trust)) as link:
                link.request("POST", "/v1/control/register-node", request.SerializeToString(), headers)
                body = (response := link.getresponse()).read()
        except (OSError, HTTPException) as error:
            raise RunError(f"The SuperLink on port {self.port} did not answer: {error}.") from None
        if response.status != 200:
            reason = f"{response.reason} {body.decode(errors='replace')}".strip()
            raise RunError(f"The SuperLink on port {self.port} refused a device's key: {reason}")
        return RegisterNodeResponse.FromString(body).node_id

    def call(self, *words: object) -> dict[str, Any]:
        """`flwr` can exit 0 when it is refused, so read what it printed."""
        with tempfile.TemporaryDirectory(prefix="fewfed-") as home:
            write_connection(Path(home), self.port, self.authority)
            try:
                done = subprocess.run(
                    ["flwr", *map(str, words), _CONNECTION, "--format", "json"],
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


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def write_connection(home: Path, control_port: int, authority: Path | None) -> None:
    address = f"{LOOPBACK}:{control_port}"
    security = {"root-certificates": str(authority)} if authority else {"insecure": True}
    connections = {"default": _CONNECTION, _CONNECTION: {"address": address, **security}}
    write_atomically(home / "config.toml", tomli_w.dumps({"superlink": connections}).encode())
    if token := control_token(authority):
        login = {"authn-type": "oidc", "oidc-access-token": token, "oidc-refresh-token": token}
        stored = {
            f"flower.account-auth.{address}.{key}": base64.b64encode(value.encode()).decode()
            for key, value in login.items()
        }
        write_atomically(home / "credentials.yaml", json.dumps(stored).encode(), 0o600)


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
    private: Any = load_ssh_private_key(key.read_bytes(), None)
    with grpc.secure_channel(address, grpc.ssl_channel_credentials(authority.read_bytes())) as channel:
        signed = grpc.intercept_channel(channel, NodeAuthClientInterceptor(private, private.public_key()))
        try:
            FleetStub(signed).GetRun(GetRunRequest(), timeout=timeout_s)
        except grpc.RpcError as error:
            return str(error.details())
    return ""
