"""The gRPC link to a device's worker, over a unix socket: bytes in, bytes out."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc

from fewfed.common.errors import InputError
from fewfed.common.protocol.payload import Payload

SOCKET_VARIABLE = "FEWFED_WORKER_SOCKET"
_SERVICE = "fewfed.Worker"
_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
_CALLERS = 4  # at once; the requests of others are not read until their turn


def serve(
    socket: Path,
    answer: Callable[[bytes, Callable[[], bool], float], bytes],
    routes: Mapping[str, Callable[[bytes], bytes]],
) -> grpc.Server:
    """Start answering. `answer` is also told whether its caller still waits, and for how long it will."""

    def take(route: Callable[[bytes], bytes], request: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            return route(request)
        except InputError as error:
            return context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    methods: dict[str, Callable[..., bytes]] = {name: partial(take, route) for name, route in routes.items()}
    methods["Exchange"] = lambda request, call: answer(request, call.is_active, call.time_remaining())
    handlers = {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
    service = grpc.method_handlers_generic_handler(_SERVICE, handlers)
    server = grpc.server(ThreadPoolExecutor(_CALLERS), [service], options=_OPTIONS)
    server.add_insecure_port(f"unix:{socket}")
    socket.chmod(0o600)  # whoever can connect can feed the device, and read its sums
    server.start()
    return server


@contextmanager
def calling(socket: Path, method: str, timeout_s: float) -> Iterator[Callable[[bytes], bytes]]:
    with grpc.insecure_channel(f"unix:{socket}", [*_OPTIONS, ("grpc.enable_http_proxy", 0)]) as channel:

        def call(request: bytes) -> bytes:
            try:
                return channel.unary_unary(f"/{_SERVICE}/{method}")(request, timeout=timeout_s)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise InputError(error.details()) from None
                raise ConnectionError(f"its worker did not answer ({error.code().name.lower()})") from None

        yield call


def relayed(socket: Path, request: bytes, left_s: float) -> bytes:
    """The worker's reply to an exchange, or one that says why there is none."""
    try:
        with calling(socket, "Exchange", left_s) as call:
            return call(request)
    except ConnectionError as error:
        return Payload.failure(str(error), absent=True).to_bytes()
