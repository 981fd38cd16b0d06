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
    """It must have TLS, without which Flower lets a node register any key."""
    trusted = (
        Path(authority).read_bytes() if authority else ssl.get_server_certificate((LOOPBACK, port)).encode()
    )
    answers, options = set(), [("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"{LOOPBACK}:{port}", grpc.ssl_channel_credentials(trusted), options) as channel:
        for method in FLEET.methods_by_name:
            try:
                channel.unary_unary(f"/{FLEET.full_name}/{method}")(b"", timeout=60)
                answers.add("OK")
            except grpc.RpcError as error:
                answers.add(error.code().name)
    return answers


if __name__ == "__main__":
    print(*answers_under(int(sys.argv[1]), *sys.argv[2:]), sep="\n")
