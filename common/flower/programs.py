"""Flower's programs with our changes: `python -m fewfed.common.flower.programs server|device PROGRAM ...`."""

import gc
import hmac
import multiprocessing
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NoReturn

from flwr.supercore.constant import TaskType
from flwr.supercore.exit.exit_handler import registered_exit_handlers
from flwr.supercore.superexec.executor.types import ExecutionSpec, LaunchResult
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fewfed.common.flower.commands import CLIENT_APP, TOKEN_FILE_FLAG

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.max_reconnect_backoff_ms", 5_000),
]
_CLIENT_RUNTIME = "flwr.supernode.runtime.run_clientapp"


def _replace(owner: str, name: str, change: Callable[[Any], Any]) -> None:
    """Setting a name that Flower does not use would silently leave the program unprotected."""
    try:
        target = resolve_name(owner)
        original = getattr(target, name)
    except (ImportError, AttributeError):
        sys.exit(f"This Flower has no {owner}.{name}, so fewfed cannot secure it. Install flwr==1.39.0.")
    setattr(target, name, change(original))


def _require_credentials(module: str, token: bytes | None) -> None:
    """Flower checks requests to its Runtime API, given a secret. Any other needs `token`."""

    def allowed(scope: Scope) -> bool:
        given = dict(scope["headers"]).get(b"authorization", b"")
        return scope["path"].startswith("/v1/runtime/") or bool(
            token and hmac.compare_digest(given, b"Bearer " + token)
        )

    def guarded(app: ASGIApp) -> ASGIApp:
        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            passes = scope["type"] == "lifespan" or allowed(scope)
            await (app if passes else Response(status_code=401))(scope, receive, send)

        return serve

    _replace(f"{module}:", "create_app", lambda create: lambda *a, **k: guarded(create(*a, **k)))


def _superlink() -> None:
    token = Path(sys.argv.pop(1).removeprefix(TOKEN_FILE_FLAG)).read_bytes()
    _require_credentials("flwr.superlink.main", token)
    import_module("flwr.superlink.cli").flower_superlink()


def _supernode() -> None:
    """With keepalives on its channel. Without them, a link that drops silently stalls it."""

    def kept_alive(open_channel: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *address, options=(): open_channel(*address, options=[*options, *_KEEPALIVE])

    _replace("grpc:", "secure_channel", kept_alive)
    _replace("grpc:", "insecure_channel", kept_alive)
    _require_credentials("flwr.supernode.main", None)
    # It would open the server's app to read its settings, of which we need none.
    _replace("flwr.supernode.start_client_internal:", "get_fused_config_from_fab", lambda _: lambda *_: {})
    import_module("flwr.supernode.cli").flower_supernode()


def _execute(task: Callable[[ExecutionSpec], None]) -> None:
    """A SuperExec that runs `task` in a child. Flower's would show the task's token on a command line.

    A new interpreter takes seconds to import Flower, so on Linux the child is forked. That is safe there,
    since this process has one thread and neither a gRPC channel nor torch.
    """
    processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

    def launch(_: object, spec: ExecutionSpec) -> LaunchResult:
        processes.Process(target=task, args=[spec]).start()
        return LaunchResult.accepted()

    _replace(
        "flwr.supercore.superexec.executor.subprocess_executor:SubprocessExecutor", "launch", lambda _: launch
    )
    program = import_module("flwr.supercore.cli").flower_superexec
    gc.freeze()  # or a child's collector would copy the pages that it shares
    program()


def _server_executor() -> None:
    import_module("flwr.superlink.cli")  # once, for every child
    _execute(_server_task)


def _server_task(spec: ExecutionSpec) -> None:
    if spec.task_type != TaskType.SERVER_APP:
        sys.exit(f"A task of type {spec.task_type} was refused: this SuperLink runs only ServerApps.")
    registered_exit_handlers.clear()  # the executor's
    sys.argv = [
        *("flwr-serverapp", f"--runtime-api-address={spec.runtime_api_address}", f"--token={spec.token}"),
        *(f"--root-certificates={spec.root_certificates_path}", f"--parent-pid={spec.parent_pid}"),
    ]
    import_module("flwr.superlink.cli").flwr_serverapp()


def _device_executor() -> None:
    _answer_with(resolve_name(CLIENT_APP))  # if that cannot be done, stop before the first message
    _execute(_device_task)


def _device_task(spec: ExecutionSpec) -> None:
    """The server chooses the type of task. The SuperNode waits for a reply to any, so a refusal is one."""
    registered_exit_handlers.clear()  # the executor's
    _answer_with(resolve_name(CLIENT_APP) if spec.task_type == TaskType.CLIENT_APP else _refuse)
    import_module(_CLIENT_RUNTIME).run_clientapp(
        spec.runtime_api_address,
        spec.token,
        insecure=False,
        certificates=Path(str(spec.root_certificates_path)).read_bytes(),
        parent_pid=spec.parent_pid,
        runtime_dependency_install=False,
    )


def _answer_with(app: Callable[..., object]) -> None:
    """In place of the app that the server sent, which is neither unpacked nor imported."""
    for name in ("install_from_fab", "get_project_dir"):
        _replace(f"{_CLIENT_RUNTIME}:", name, lambda _: lambda *_, **__: None)
    _replace(f"{_CLIENT_RUNTIME}:", "get_load_client_app_fn", lambda _: lambda **_: lambda *_: app)


def _refuse(**_: object) -> NoReturn:
    raise PermissionError("this device runs only fewfed's ClientApp")


if __name__ == "__main__":
    _, side, *sys.argv = sys.argv
    {
        ("server", "flower-superlink"): _superlink,
        ("server", "flower-superexec"): _server_executor,
        ("device", "flower-supernode"): _supernode,
        ("device", "flower-superexec"): _device_executor,
    }[side, sys.argv[0]]()
