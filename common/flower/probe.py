"""Ask a SuperLink's Fleet API what it makes of a node's signed request."""

from pathlib import Path
from typing import Any

import grpc
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.client.grpc_rere_client.node_auth_client_interceptor import NodeAuthClientInterceptor
from flwr.proto.fleet_pb2_grpc import FleetStub
from flwr.proto.run_pb2 import GetRunRequest

WRONG_TIME, WRONG_NODE = "Invalid timestamp", "Invalid node ID"  # the SuperLink's words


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
