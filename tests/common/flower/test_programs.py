"""Our changes to Flower's programs, and the credentials that they take."""

import re
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from flwr.app import Message, Metadata, RecordDict
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree
from flwr.supercore.object_store.in_memory_object_store import InMemoryObjectStore
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supernode import start_client_internal
from flwr.supernode.nodestate.in_memory_nodestate import InMemoryNodeState
from helpers import ROOT

from fewfed import InputError
from fewfed.common.flower import commands as flower
from fewfed.common.flower import programs
from fewfed.common.flower.control import write_connection
from fewfed.common.flower.credentials import loopback_credentials

NAMES = ["install_from_fab", "get_project_dir", "get_load_client_app_fn"]


@pytest.mark.parametrize("missing", NAMES)
def test_a_device_does_not_start_on_a_flower_that_it_cannot_guard(monkeypatch, missing):
    runtime = import_module(programs._CLIENT_RUNTIME)
    for name in NAMES:
        monkeypatch.setattr(runtime, name, getattr(runtime, name))  # so that each is restored
    monkeypatch.delattr(runtime, missing)
    monkeypatch.setattr(programs, "_SERVER_ONLY", {})  # this process may need them
    with pytest.raises(SystemExit, match=missing):
        programs._prepare_device()


def test_a_device_imports_nothing_that_a_light_kit_leaves_out():
    overrides = (ROOT / "deploy/kit/pins/light-overrides.in").read_text()
    absent = [
        name.removeprefix("python-").replace("-", "_") for name in re.findall(r"(?m)^(\S+);", overrides)
    ]
    script = f"""
import sys
sys.modules |= dict.fromkeys({[*absent, "torch", "transformers", "pyarrow", "onnx"]})
import fewfed.client.worker, fewfed.deploy.cli.main, fewfed.deploy.doctor.examination
import fewfed.deploy.device.feed, fewfed.deploy.device.suggest, fewfed.deploy.device.up
from fewfed.common.flower import programs
programs._prepare_device()
"""
    assert "sqlalchemy" in absent and not subprocess.run([sys.executable, "-c", script]).returncode


def test_a_supernode_forgets_only_the_tasks_that_have_ended():
    state, create = InMemoryNodeState(None), programs._forgetting(InMemoryNodeState.create_task)
    ended, running = (create(state, task_type=programs.TaskType.CLIENT_APP, run_id=1) for _ in range(2))
    assert state.finish_task(ended, "stopped", "")
    new = create(state, task_type=programs.TaskType.CLIENT_APP, run_id=1)
    assert {task.task_id for task in state.get_tasks()} == {running, new}


def test_a_stray_reply_does_not_leave_a_supernode_one_answer_behind():
    def stored(key, reply_to=""):
        metadata = SimpleNamespace(message_id=key, reply_to_message_id=reply_to)
        state.store_message(SimpleNamespace(metadata=metadata))

    def push_one(state):
        """As Flower's does, with each reply coming only once the last has gone."""
        stored("reply", reply_to=(answered := replies.pop(0)))
        state.delete_messages(message_ids=["reply", answered])

    state, replies = InMemoryNodeState(None), ["lost", "current", "next"]
    stored("current")
    programs._until_answered(push_one)(state=state)
    assert replies == ["next"]


@pytest.mark.parametrize("step", ["pull_object", "confirm_message_received"])
def test_a_message_whose_run_stops_while_it_comes_is_not_awaited(step):
    def stop(*_):
        raise RunNotRunningException

    message = Message(RecordDict(), metadata=Metadata(1, "", 1, 2, "", "", 0.0, 60.0, "train"))
    state = InMemoryNodeState(objects := InMemoryObjectStore())
    message.metadata.__dict__["_message_id"] = message.object_id
    state.store_run(Run.create_empty(message.metadata.run_id))
    parts = get_all_nested_objects(message)
    steps = dict.fromkeys(["node_config", "get_run", "get_fab", "trusted_entities"])
    steps |= {"receive": lambda: (message, get_object_tree(message)), "confirm_message_received": print}
    steps |= {"pull_object": lambda _, key: parts[key].deflate(), step: stop}
    receive = programs._dropping_stopped(start_client_internal._pull_and_store_message)
    assert receive(state=state, object_store=objects, **steps) is None
    assert not state.get_messages(is_reply=False)
    assert [bool(task.finished_at) for task in state.get_tasks()] == [True]


def test_a_child_that_is_not_forked_has_the_same_guard(monkeypatch, tmp_path):
    """Off Linux it inherits nothing from its executor."""
    runtime, loaded = import_module(programs._CLIENT_RUNTIME), []
    for name in NAMES:
        monkeypatch.setattr(runtime, name, None)

    def run(*_, **__):
        runtime.install_from_fab(b"no archive")
        loaded.append(runtime.get_load_client_app_fn(multi_app=True)("their", "own", "app"))

    monkeypatch.setattr(runtime, "run_clientapp", run)
    authority = loopback_credentials(tmp_path) / flower.AUTHORITY
    for kind in programs.TaskType:
        where = {"runtime_api_address": "", "token": "", "parent_pid": 0, "root_certificates_path": authority}
        programs._device_task(SimpleNamespace(task_type=kind, **where))
        ours = kind == programs.TaskType.CLIENT_APP
        assert loaded.pop() is (sys.modules["fewfed.client.app"].app if ours else programs._refuse)


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda token: token[:32], lambda token: bytes(8) + token[8:]]
)
def test_a_damaged_control_token_is_named_and_the_next_start_replaces_it(tmp_path, damage):
    token = loopback_credentials(tmp_path) / flower.CONTROL_TOKEN
    token.write_bytes(damage(token.read_bytes()))
    with pytest.raises(InputError, match=r"control\.token is damaged"):
        write_connection(tmp_path / "home", 1, tmp_path / flower.AUTHORITY)
    write_connection(tmp_path / "home", 1, loopback_credentials(tmp_path) / flower.AUTHORITY)
