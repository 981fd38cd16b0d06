"""Everything that is specific to Flower 1.39: its environment, commands and internal message identity."""

import time
from pathlib import Path

import tomli_w
from flwr.app import Array, ArrayRecord, Message, Metadata, RecordDict
from flwr.supercore.task_identity import TaskIdentity

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
MESSAGE_TYPE = "train"
LOOPBACK = "127.0.0.1"
_CONNECTION = "fewfed"


def wrap(packet: bytes) -> RecordDict:
    """One array, since Flower makes a request for each."""
    array = Array(dtype="uint8", shape=(len(packet),), stype="fewfed.packet", data=packet)
    return RecordDict({"fewfed": ArrayRecord({"packet": array})})


def unwrap(content: RecordDict) -> bytes:
    """Empties `content`. Flower's records refer to themselves, and would hold the bytes until collected."""
    return content.array_records["fewfed"].pop("packet").data


def act_as_server() -> None:
    """Allow messages to be made outside a ServerApp's process."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


def with_id(message: Message, message_id: str) -> Message:
    """`message` as a SuperLink would deliver it, with its time to live starting now."""
    sent = message.metadata
    route = sent.run_id, message_id, sent.src_node_id, sent.dst_node_id
    metadata = Metadata(*route, "", sent.group_id, time.time(), sent.ttl, sent.message_type)
    return Message(message.content, metadata=metadata)  # type: ignore[call-overload]


def superlink_command(fleet_port: int, control_port: int) -> list[str]:
    """Left to itself the SuperLink would start its SuperExec in a new session, out of our reach."""
    return [
        *("flower-superlink", "--insecure", "--isolation", "process"),
        *("--fleet-api-address", f"{LOOPBACK}:{fleet_port}", "--host", LOOPBACK, "--port", str(control_port)),
        "--disable-runtime-dependency-installation",
    ]


def superexec_command(control_port: int) -> list[str]:
    return ["flower-superexec", "--insecure", "--runtime-api-address", f"{LOOPBACK}:{control_port}"]


def supernode_command(
    superlink: str, own_port: int, authority: Path | None = None, key: Path | None = None
) -> list[str]:
    security = ["--root-certificates", str(authority)] if authority else ["--insecure"]
    security += ["--auth-supernode-private-key", str(key)] if key else []
    return [
        "flower-supernode",
        *security,
        "--superlink",
        superlink,
        "--host",
        LOOPBACK,
        "--port",
        str(own_port),
    ]


def stop_command(run_id: str) -> list[str]:
    return ["flwr", "stop", run_id, _CONNECTION]


def submit_command(home: Path, control: str, run_folder: Path, authority: Path | None = None) -> list[str]:
    """Write, under `home`, a Flower app that only names our installed one, and give the command to run it."""
    app = home / "app"
    app.mkdir(parents=True)
    components = {"serverapp": "fewfed.server.app:app", "clientapp": "fewfed.client.app:app"}
    project = {"name": "fewfed-launcher", "version": "1.0.0", "description": "Runs fewfed", "license": "MIT"}
    settings = {"publisher": "fewfed", "components": components, "config": {"out": str(run_folder)}}
    manifest = {"project": project, "tool": {"flwr": {"app": settings}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(manifest), "utf-8")
    connection = {
        "address": control,
        **({"root-certificates": str(authority)} if authority else {"insecure": True}),
    }
    (home / "config.toml").write_text(
        tomli_w.dumps({"superlink": {"default": _CONNECTION, _CONNECTION: connection}})
    )
    return ["flwr", "run", str(app), _CONNECTION, "--format", "json"]
