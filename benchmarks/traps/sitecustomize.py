"""For the fault campaign's processes: shorter waits, traps at exact moments, and a log of masked replies.

A trap is set by making a file in the folder TRAPS. The process that comes to it deletes the file, and dies.
"""

import hashlib
import os
import signal
import sys
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

TRAPS = Path(os.environ["TRAPS"])
_DEADLINE_S, _KEEPALIVE_MS = 20, 5000
_WAITS = {
    "flwr.client.grpc_rere_client.connection": {"HEARTBEAT_DEFAULT_INTERVAL": 6},  # offline after twice that
    "flwr.server.superlink.fleet.message_handler.message_handler": {"HEARTBEAT_MIN_INTERVAL": 6},
    "flwr.supercore.heartbeat": {"HEARTBEAT_DEFAULT_INTERVAL": 9},  # a beat every 3.2 s
    "flwr.supercore.corestate.sql_corestate": {"OBJECT_PUSH_SESSION_TTL_SECONDS": 8},  # for a broken upload
    "flwr.supercore.retry.grpc_retry": {"MAX_RETRY_DELAY": 2},
    "flwr.supercore.retry.http_retry": {"MAX_RETRY_DELAY": 2},
    "fewfed.deploy.processes.group": {"_RESTART_S": 5, "_LATER_RESTART_S": 5},
    "fewfed.deploy.fleet.up": {"_RETRY_S": 15},
    "fewfed.server.clients.manager": dict.fromkeys(["_FIRST_GREETING_S", "_LATER_GREETING_S"], _DEADLINE_S),
    "fewfed.server.fleet.service": {"_GREETING_S": _DEADLINE_S},
    "fewfed.server.fleet.watcher": dict.fromkeys(["DESCRIBE_S", "_LONG_S"], _DEADLINE_S),
    "fewfed.server.fleet.publishing": {"_DELIVERY_S": 1},
}


def _sprung(name):
    with suppress(FileNotFoundError):
        (TRAPS / name).unlink()
        return True
    return False


def _trap(name):
    if _sprung(name):
        os.kill(os.getpid(), signal.SIGKILL)


def _device():
    """A worker's argument is NAME/device/device.json."""
    return Path(sys.argv[1]).parents[1].name


def _serving(serve, device, request, *rest):
    masking = request.fields.get("masking")
    if masking and masking["neighbours"]:
        _trap(f"worker at work {_device()}")
    reply = serve(device, request, *rest)
    if masking and reply.arrays:
        digest = hashlib.sha256(reply.arrays["words"].data).hexdigest()
        with (TRAPS / "replies").open("a") as replies:
            replies.write(f"{_device()} {masking['nonce']} {digest}\n")
        _trap(f"worker before sending {_device()}")
    return reply


def _keeping_reply(write, *arguments):
    """The nonce has yet to be recorded."""
    write(*arguments)
    _trap(f"worker in a save {_device()}")


def _inserting(insert, *arguments):
    """The rows have yet to be committed."""
    insert(*arguments)
    _trap(f"worker in a feed {_device()}")


def _saving(write, *arguments):
    """The round's line has been written, and its checkpoint has not."""
    if sys.argv[0] == "flwr-serverapp":
        _trap("server in a save")
    write(*arguments)


def _sending(send, transport, requests, deadline_s, *rest):
    """The trap `hold` keeps a repair waiting, for as long as the file `held` names the process."""
    if any(each.fields["verb"] == "reveal" for each in requests.values()) and _sprung("hold"):
        (held := TRAPS / "held").write_text(str(os.getpid()))
        while held.exists():
            time.sleep(0.1)
    return send(transport, requests, min(deadline_s, _DEADLINE_S), *rest)


def _dialling(dial, *address, options=(), **more):
    hurried = [(key, _KEEPALIVE_MS if key.endswith("_ms") else value) for key, value in options]
    return dial(*address, options=hurried, **more)


_WRAPPERS = {
    "fewfed.client.device": ("Device", "_serve", _serving),
    "fewfed.client.masking": ("", "write_arrays", _keeping_reply),
    "fewfed.client.storage.store": ("Store", "_insert", _inserting),
    "fewfed.server.run.checkpoint": ("", "write_arrays", _saving),
    "fewfed.server.clients.transport": ("Transport", "send", _sending),
    "grpc": ("", "secure_channel", _dialling),
}


def _change(module):
    vars(module).update(_WAITS.get(module.__name__, {}))
    if module.__name__ in _WRAPPERS:
        kind, name, wrapper = _WRAPPERS[module.__name__]
        original = getattr(owner := getattr(module, kind) if kind else module, name)
        setattr(owner, name, lambda *arguments, **named: wrapper(original, *arguments, **named))


class _Finder:
    """Changes a module as it is imported, so that no process imports more than it would have."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _WAITS and name not in _WRAPPERS:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _change(module))
        return spec


sys.meta_path.insert(0, _Finder)
