"""The gRPC link between a ClientApp and its device's worker: bytes in, bytes out, over a unix socket."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

SOCKET_VARIABLE = "FEWFED_WORKER_SOCKET"
_SERVICE, _METHOD = "fewfed.Worker", "Exchange"
_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]


def serve(socket: Path, answer: Callable[[bytes, Callable[[], bool]], bytes]) -> grpc.Server:
    """Start answering, one request at a time. `answer` is also told whether its caller still waits."""
    method = grpc.unary_unary_rpc_method_handler(lambda request, context: answer(request, context.is_active))
    service = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})
    server = grpc.server(ThreadPoolExecutor(1), [service], options=_OPTIONS)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server


def call(socket: Path, request: bytes, timeout_s: float) -> bytes:
    with grpc.insecure_channel(f"unix:{socket}", [*_OPTIONS, ("grpc.enable_http_proxy", 0)]) as channel:
        try:
            return channel.unary_unary(f"/{_SERVICE}/{_METHOD}")(request, timeout=timeout_s)
        except grpc.RpcError as error:
            raise ConnectionError(f"its worker did not answer ({error.code().name.lower()})") from None
