"""Flower's programs with our changes: `python -m fewfed.common.flower.programs PROGRAM ...`."""

import gc
import hmac
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from flwr.supercore.constant import TaskType
from flwr.supercore.exit.exit_handler import registered_exit_handlers
from flwr.supercore.run import RunNotRunningException
from flwr.supercore.superexec.executor.types import ExecutionSpec, LaunchResult
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fewfed.common.flower.commands import CLIENT_APP, EXECUTOR_FOLLOWS, TOKEN_FILE_FLAG
from fewfed.common.flower.polling import HeldPolls, paced

_KEEPALIVE = [
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.max_reconnect_backoff_ms", 5_000),
]
_CLIENT_RUNTIME = "flwr.supernode.runtime.run_clientapp"
_NODE_LOOP = "flwr.supernode.start_client_internal:"
# Flower imports these on a device, which never calls them. They bring SQLAlchemy, which a light kit lacks.
_SERVER_ONLY = {
    "flwr.supercore.object_store.sql_object_store": "SqlObjectStore",
    "flwr.supercore.cli.flwr_agentapp": "flwr_agentapp",
    "flwr.supercore.cli.flwr_connector": "flwr_connector",
    "flwr.supercore.cli.flwr_model": "flwr_model",
}
_SOON_S = 0.05  # in place of Flower's 0.5 or 1 s, where what it waits for is under way
_PATIENT_DATABASE = "busy_timeout", "60000"  # after Flower's 5 s, a busy disk would fail a run
_EXECUTOR_POLL_S = 10  # a device's is woken for each task
# A new interpreter takes seconds to import Flower, and shares no memory. Forking is safe on Linux, since
# the parent has started no thread, and has neither a gRPC channel nor torch.
_PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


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
    _replace("flwr.supercore.sql_mixin:", "SQLITE_PRAGMAS", lambda usual: (*usual, _PATIENT_DATABASE))
    polls, link = HeldPolls(), "flwr.server.superlink"
    _replace(f"{link}.fleet.grpc_rere.fleet_servicer:FleetServicer", "PullMessages", polls.holding)
    for state in ("in_memory_linkstate:InMemoryLinkState", "sql_linkstate:SqlLinkState"):
        _replace(f"{link}.linkstate.{state}", "store_message_ins", polls.announcing)
    import_module("flwr.superlink.cli").flower_superlink()


def _device() -> None:
    """A SuperNode, with its executor as a child. When either ends, so does the other."""
    at = sys.argv.index(EXECUTOR_FOLLOWS)
    sys.argv, executor_arguments = sys.argv[:at], sys.argv[at + 1 :]
    _prepare_device()
    tasks, bell = _PROCESSES.Pipe(duplex=False)
    gc.freeze()  # or each one's collector would copy the pages that they share
    executor = _PROCESSES.Process(target=_device_executor, args=[executor_arguments, tasks, bell])
    executor.start()
    tasks.close()

    def sleep(_: float) -> None:
        if not executor.is_alive():
            signal.raise_signal(signal.SIGTERM)  # it signs off, so that it can sign on again at once
        time.sleep(_SOON_S)

    def ringing(await_reply: Callable[..., None]) -> Callable[..., None]:
        def ring(**arguments: object) -> None:
            with suppress(BrokenPipeError):
                bell.send_bytes(b"")
            await_reply(**arguments)

        return ring

    _replace(_NODE_LOOP, "time", lambda _: SimpleNamespace(sleep=sleep))
    _replace(_NODE_LOOP, "_pull_and_store_message", _dropping_stopped)
    _replace(_NODE_LOOP, "_pull_and_store_message", paced)
    _replace(_NODE_LOOP, "_push_messages", _until_answered)
    _replace(_NODE_LOOP, "_push_messages", ringing)
    with closing(bell):
        _supernode()


def _dropping_stopped(receive: Callable[..., int | None]) -> Callable[..., int | None]:
    """A stock SuperNode keeps a message whose run stopped while it came, and `_until_answered` would wait for
    ever. After an ordinary error it drops the message.
    """

    def failing(call: Callable[..., object]) -> Callable[..., object]:
        def fail(*arguments: object) -> object:
            try:
                return call(*arguments)
            except RunNotRunningException:
                raise ConnectionError("its run has stopped") from None

        return fail

    def drop(**arguments: Any) -> int | None:
        steps = {name: failing(arguments[name]) for name in ("pull_object", "confirm_message_received")}
        return receive(**arguments | steps)

    return drop


def _until_answered(push_replies: Callable[..., None]) -> Callable[..., None]:
    """A stock SuperNode goes on after any reply. One stray reply, as to a message whose receipt failed,
    would leave it sending each answer only when the next message comes.
    """

    def push(*, state: Any, **arguments: object) -> None:
        push_replies(state=state, **arguments)
        while any(not each.message.metadata.reply_to_message_id for each in [*state.msg_store.values()]):
            push_replies(state=state, **arguments)

    return push


def _prepare_device() -> None:
    """What its processes share. If they cannot be guarded, it stops before the first message."""
    for module, name in _SERVER_ONLY.items():
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, None)
    for module in ("flwr.supernode.cli", "flwr.supercore.cli"):
        import_module(module)
    _answer_with(resolve_name(CLIENT_APP))
    _retry_soon()


def _retry_soon() -> None:
    """A message is announced before its content has arrived, so the first pull often fails."""
    for function in ("pull_objects", "pull_and_inflate_object_from_tree"):
        owner = f"flwr.supercore.inflatable.inflatable_utils:{function}"
        _replace(owner, "__kwdefaults__", lambda defaults: defaults | {"initial_backoff": _SOON_S})


def _supernode() -> None:
    """With keepalives on its channel. Without them, a link that drops silently stalls it."""

    def kept_alive(open_channel: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *address, options=(): open_channel(*address, options=[*options, *_KEEPALIVE])

    _replace("grpc:", "secure_channel", kept_alive)
    _replace("grpc:", "insecure_channel", kept_alive)
    _require_credentials("flwr.supernode.main", None)
    _replace("flwr.supernode.nodestate.in_memory_nodestate:InMemoryNodeState", "create_task", _forgetting)
    # It would open the server's app to read its settings, of which we need none.
    _replace(_NODE_LOOP, "get_fused_config_from_fab", lambda _: lambda *_: {})
    import_module("flwr.supernode.cli").flower_supernode()


def _forgetting(create_task: Callable[..., Any]) -> Callable[..., Any]:
    """A stock SuperNode keeps a record of every message's task for ever, and reads them all at each poll."""

    def create(state: Any, *arguments: object, **named: object) -> Any:
        with state.lock_task_store:
            for key in [key for key, task in state.task_store.items() if task.finished_at]:
                del state.task_store[key]
        return create_task(state, *arguments, **named)

    return create


def _execute(task: Callable[[ExecutionSpec], None]) -> None:
    """A SuperExec that runs `task` in a child. Flower's would show the task's token on a command line."""

    def launch(_: object, spec: ExecutionSpec) -> LaunchResult:
        _PROCESSES.Process(target=task, args=[spec]).start()
        return LaunchResult.accepted()

    _replace(
        "flwr.supercore.superexec.executor.subprocess_executor:SubprocessExecutor", "launch", lambda _: launch
    )
    program = import_module("flwr.supercore.cli").flower_superexec
    gc.freeze()  # or a child's collector would copy the pages that it shares
    program()


def _server_executor() -> None:
    import_module("flwr.superlink.cli")  # once, for every child
    _retry_soon()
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


def _device_executor(arguments: list[str], tasks: Connection, bell: Connection) -> None:
    def await_task(timeout_s: float | None) -> None:
        try:
            if tasks.poll(timeout_s):
                tasks.recv_bytes()
        except EOFError:  # the SuperNode has ended
            for child in _PROCESSES.active_children():
                child.kill()
            os._exit(0)

    bell.close()
    sys.argv = arguments
    _prepare_device()  # if it was not forked
    clock = SimpleNamespace(sleep=lambda _: await_task(_EXECUTOR_POLL_S))
    _replace("flwr.supercore.superexec.run_superexec:", "time", lambda _: clock)
    await_task(None)  # until then, the SuperNode may not be listening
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
    del sys.argv[0]
    {"flower-superlink": _superlink, "flower-superexec": _server_executor, "flower-supernode": _device}[
        sys.argv[0]
    ]()
