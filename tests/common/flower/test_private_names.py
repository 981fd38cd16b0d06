"""What we rely on in Flower beyond its public API. A new release that drops any of it fails here."""

import ast
import inspect
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from fewfed.common import flower
from fewfed.common.flower import commands, control

PACKAGE = Path(flower.__file__).parent
ROOT = PACKAGE.parents[1]
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy", "flwr.simulation"}
EXECUTOR = "flwr.supercore.superexec.executor"
CLIENT_RUNTIME = "flwr.supernode.runtime.run_clientapp"
# Those that are reached by a string or an attribute, and so are in no import statement.
UNIMPORTED = {
    "flwr.superlink.cli": ["flower_superlink", "flwr_serverapp"],
    "flwr.superlink.main": ["create_app"],
    "flwr.supernode.cli": ["flower_supernode"],
    "flwr.supernode.main": ["create_app"],
    "flwr.supernode.nodestate.in_memory_nodestate": ["InMemoryNodeState.create_task"],
    "flwr.supernode.start_client_internal": [
        "get_fused_config_from_fab",
        "_pull_and_store_message",
        "_push_messages",
        "time",
    ],
    "flwr.supercore.superexec.run_superexec": ["time"],
    "flwr.supercore.inflatable.inflatable_utils": ["pull_objects", "pull_and_inflate_object_from_tree"],
    "flwr.server.superlink.fleet.grpc_rere.fleet_servicer": ["FleetServicer.PullMessages"],
    "flwr.server.superlink.linkstate.in_memory_linkstate": ["InMemoryLinkState.store_message_ins"],
    "flwr.server.superlink.linkstate.sql_linkstate": ["SqlLinkState.store_message_ins"],
    "flwr.supercore.sql_mixin": ["SQLITE_PRAGMAS"],
    "flwr.supercore.cli": ["flower_superexec"],
    "flwr.supercore.constant": ["TaskType.SERVER_APP", "TaskType.CLIENT_APP"],
    f"{EXECUTOR}.subprocess_executor": ["SubprocessExecutor.launch"],
    f"{EXECUTOR}.types": ["LaunchResult.accepted"],
    CLIENT_RUNTIME: ["run_clientapp", "install_from_fab", "get_project_dir", "get_load_client_app_fn"],
}


def flower_imports(path):
    """Each as `module:name`."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "flwr":
            yield from (f"{node.module}:{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (f"{each.name}:" for each in node.names if each.name.split(".")[0] == "flwr")


def test_only_the_flower_package_imports_flowers_internals():
    folders = "api", "client", "common", "deploy", "server", "strategies"
    paths = [path for name in folders for path in (ROOT / name).rglob("*.py") if path.parent != PACKAGE]
    modules = {(path, name.partition(":")[0]) for path in paths for name in flower_imports(path)}
    assert modules and [each for each in modules if each[1] not in PUBLIC] == []


@pytest.mark.parametrize(
    "name",
    sorted(
        {name for path in PACKAGE.glob("*.py") for name in flower_imports(path)}
        | {f"{module}:{name}" for module, names in UNIMPORTED.items() for name in names}
    ),
)
def test_flower_has_the_name(name):
    resolve_name(name)


def test_flower_takes_the_arguments_that_we_give():
    spec = resolve_name(f"{EXECUTOR}.types:ExecutionSpec").__dataclass_fields__
    assert {"task_type", "token", "runtime_api_address", "root_certificates_path", "parent_pid"} <= {*spec}
    inspect.signature(import_module(CLIENT_RUNTIME).run_clientapp).bind(
        "", "", insecure=False, certificates=b"", parent_pid=0, runtime_dependency_install=False
    )


def test_flower_has_the_variables_and_words_that_we_count_on(monkeypatch):
    """It would ignore an unknown variable in silence."""
    monkeypatch.setattr("os.environ", {})
    variables = [name for name in commands.environment(Path()) | commands.SMALL_PIECES if "FLWR" in name]
    words = [*variables, control.WRONG_TIME, control.WRONG_NODE, "/v1/runtime", "initial_backoff"]
    words += ["/start-run", "/stop-run", "/list-nodes", "/register-node", "/unregister-node"]
    source = b"".join(path.read_bytes() for path in Path(import_module("flwr").__path__[0]).rglob("*.py"))
    assert [word for word in words if word.encode() not in source] == []
