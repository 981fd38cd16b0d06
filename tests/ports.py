"""Requests without a credential, to each port under a process that a test started: `ports.py PID [CA]`."""

import ssl
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

import grpc
import psutil
from flwr.proto import fleet_pb2
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

LOOPBACK = "127.0.0.1"
ROUTES = [*PROTOBUF_REQUEST_TYPES, ("POST", "/v1/runtime/responses"), ("GET", "/docs"), ("GET", "/health")]
FLEET = fleet_pb2.DESCRIPTOR.services_by_name["Fleet"]
RAY_METHODS = [  # one for each kind of Ray's gRPC servers
    "/ray.rpc.InternalKVGcsService/InternalKVKeys",
    "/ray.rpc.NodeManagerService/GetSystemConfig",
    "/ray.rpc.ObjectManagerService/FreeObjects",
    "/ray.rpc.CoreWorkerService/GetCoreWorkerStats",
]


def ports_under(pid):
    ports = set()
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # a SuperExec shows its own only to root
            ports |= {each.laddr.port for each in process.net_connections() if each.status == "LISTEN"}
    return ports


def answers_under(pid, authority=None):
    """For each port, the different answers that it gave."""
    return sorted(" ".join(sorted(_http(port) or _grpc(port, authority))) for port in ports_under(pid))


def _http(port):
    anyone = ssl.create_default_context()
    anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
    for link in (HTTPSConnection(LOOPBACK, port, context=anyone), HTTPConnection(LOOPBACK, port)):
        with closing(link), suppress(OSError, HTTPException):
            wrong = {"Authorization": "Bearer wrong"}
            return {_status(link, *route, headers) for route in ROUTES for headers in ({}, wrong)}
    return None


def _status(link, method, path, headers):
    link.request(method, path, b"", {"Content-Type": "application/protobuf", **headers})
    with link.getresponse() as response:
        response.read()
        return str(response.status)


def _grpc(port, authority):
    """Flower's must have TLS, without which it lets a node register any key. Ray's have none."""
    address, options, answers = f"{LOOPBACK}:{port}", [("grpc.enable_http_proxy", 0)], set()
    try:
        own = ssl.get_server_certificate((LOOPBACK, port)).encode()
        trust = grpc.ssl_channel_credentials(Path(authority).read_bytes() if authority else own)
        channel = grpc.secure_channel(address, trust, options)
        methods = [f"/{FLEET.full_name}/{name}" for name in FLEET.methods_by_name]
    except OSError:
        channel, methods = grpc.insecure_channel(address, options), RAY_METHODS
    with channel:
        for method in methods:
            try:
                channel.unary_unary(method)(b"", timeout=60)
                answers.add("OK")
            except grpc.RpcError as error:
                answers.add(error.code().name)
    return answers - {"UNIMPLEMENTED"} or {"unknown"}


if __name__ == "__main__":
    print(*answers_under(int(sys.argv[1]), *sys.argv[2:]), sep="\n")
