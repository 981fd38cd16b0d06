"""A SuperLink on this machine, through its Control API."""

import base64
import hashlib
import json
import socket
import ssl
import tempfile
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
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
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.run_pb2 import GetRunRequest

from fewfed.common.errors import RunError
from fewfed.common.files import write_atomically
from fewfed.common.flower.commands import CLIENT_APP, LOOPBACK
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

    def submit(self, ticket: str) -> int:
        """Start our ServerApp. Returns the run's id."""
        from flwr.cli.build import build_fab_from_disk

        with tempfile.TemporaryDirectory(prefix="fewfed-") as scratch:
            content = build_fab_from_disk(write_app(Path(scratch) / "app", ticket))
        fab = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        return api.StartRunResponse.FromString(self._call("start-run", api.StartRunRequest(fab=fab))).run_id

    def stop(self, run_id: int) -> None:
        self._call("stop-run", api.StopRunRequest(run_id=run_id))

    def nodes(self) -> set[int]:
        listing = api.ListNodesResponse.FromString(self._call("list-nodes", api.ListNodesRequest()))
        return {node.node_id for node in listing.nodes_info}

    def unregister(self, node: int) -> None:
        self._call("unregister-node", api.UnregisterNodeRequest(node_id=node))

    def register(self, public_key: str) -> int:
        """Returns the node's id."""
        key = load_ssh_public_key(public_key.encode())
        request = api.RegisterNodeRequest(
            public_key=key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        )
        return api.RegisterNodeResponse.FromString(self._call("register-node", request)).node_id

    def _call(self, route: str, request: Any) -> bytes:
        """The `flwr` command would take seconds to start, each time."""
        headers = {"Content-Type": "application/protobuf"}
        if token := control_token(self.authority):
            headers["Authorization"] = f"Bearer {token}"
        try:
            with closing(self._connection()) as link:
                link.request("POST", f"/v1/control/{route}", request.SerializeToString(), headers)
                body = (response := link.getresponse()).read()
        except (OSError, HTTPException) as error:
            raise RunError(f"The SuperLink on port {self.port} did not answer: {error}.") from None
        if response.status != 200:
            reason = f"{response.reason} {body.decode(errors='replace')}".strip()
            raise RunError(f"The SuperLink on port {self.port} refused {route}: {reason}")
        return body

    def _connection(self) -> HTTPConnection:
        if self.authority is None:
            return HTTPConnection(LOOPBACK, self.port, timeout=_PATIENCE_S)
        trust = ssl.create_default_context(cafile=self.authority)
        return HTTPSConnection(LOOPBACK, self.port, timeout=_PATIENCE_S, context=trust)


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
