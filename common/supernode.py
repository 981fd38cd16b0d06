"""A device's two Flower programs, each with one change: `python -m fewfed.common.supernode PROGRAM ...`."""

import gc
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any

import grpc
from flwr.supercore.cli import flower_superexec
from flwr.supercore.constant import TaskType
from flwr.supercore.exit.exit_handler import registered_exit_handlers
from flwr.supercore.superexec.executor.subprocess_executor import SubprocessExecutor
from flwr.supercore.superexec.executor.types import ExecutionSpec, LaunchResult
from flwr.supernode.cli import flower_supernode
from flwr.supernode.runtime.run_clientapp import run_clientapp

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.max_reconnect_backoff_ms", 5_000),
]


def _supernode() -> None:
    """With keepalives on its channel. Without them, a link that drops silently stalls it."""

    def kept_alive(open_channel: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *address, options=(): open_channel(*address, options=[*options, *_KEEPALIVE])

    grpc.secure_channel, grpc.insecure_channel = (
        kept_alive(grpc.secure_channel),
        kept_alive(grpc.insecure_channel),
    )
    flower_supernode()


def _executor() -> None:
    """It forks each message's ClientApp, since a new interpreter takes seconds to import Flower.

    That is safe on Linux, where this process has one thread and neither a gRPC channel nor torch.
    """
    afresh = SubprocessExecutor.launch

    def launch(executor: SubprocessExecutor, spec: ExecutionSpec) -> LaunchResult:
        if spec.task_type != TaskType.CLIENT_APP:
            return afresh(executor, spec)
        multiprocessing.get_context("fork").Process(target=_client_app, args=[spec]).start()
        return LaunchResult.accepted()

    if sys.platform == "linux":
        SubprocessExecutor.launch = launch  # type: ignore[assignment]
        gc.freeze()  # or a child's collector would copy the pages that it shares
    flower_superexec()


def _client_app(spec: ExecutionSpec) -> None:
    registered_exit_handlers.clear()  # the executor's
    run_clientapp(
        spec.runtime_api_address,
        spec.token,
        spec.insecure,
        parent_pid=spec.parent_pid,
        runtime_dependency_install=spec.runtime_dependency_install,
    )


if __name__ == "__main__":
    del sys.argv[0]
    {"flower-supernode": _supernode, "flower-superexec": _executor}[sys.argv[0]]()
