"""A real fleet on this machine, made with the commands that an operator and an owner would type."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from fewfed.common.flower.commands import LOOPBACK
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.processes.group import ProcessGroup, environment, reserve_port

FEWFED = [sys.executable, "-P", "-m", "fewfed.deploy.cli"]
SERVER = "server"


def until(ready: Callable[[], object], limit_s: float = 300) -> None:
    give_up = time.monotonic() + limit_s
    while not ready():
        if time.monotonic() > give_up:
            raise TimeoutError(f"nothing within {limit_s} s")
        time.sleep(0.2)


@contextmanager
def network(devices: Sequence[str]) -> Iterator[dict[str, list[str]]]:
    """For the server and each device, the words that run a command in a namespace of its own. Empty where
    namespaces are not allowed. The server is 10.77.0.1.
    """
    spaces = {name: f"fewfed-{os.getpid()}-{at}" for at, name in enumerate([SERVER, *devices])}
    steps = [f"netns add {space}" for space in spaces.values()]
    steps += [f"-n {space} link set lo up" for space in spaces.values()]
    hub = f"-n {spaces[SERVER]}"
    steps += [
        f"{hub} link add hub type bridge",
        f"{hub} addr add 10.77.0.1/24 dev hub",
        f"{hub} link set hub up",
    ]
    for at, name in enumerate(devices, 2):
        own = f"-n {spaces[name]}"
        steps += [
            f"{hub} link add to{at} type veth peer name eth0 netns {spaces[name]}",
            f"{hub} link set to{at} master hub up",
        ]
        steps += [f"{own} addr add 10.77.0.{at}/24 dev eth0", f"{own} link set eth0 up"]

    def ip(step: str) -> bool:
        with suppress(FileNotFoundError):
            return not subprocess.run(["ip", *step.split()], capture_output=True).returncode
        return False

    try:
        yield (
            {name: ["ip", "netns", "exec", space] for name, space in spaces.items()}
            if all(map(ip, steps))
            else {}
        )
    finally:
        for space in spaces.values():
            ip(f"netns delete {space}")


class Rig:
    """Each device dials through a relay of its own, so that its link can be cut."""

    def __init__(
        self,
        stack: ExitStack,
        logs: Path,
        hosts: dict[str, list[str]] | None = None,
        *,
        dashboard: bool = False,
    ) -> None:
        self.group, self._stack, self.hosts = stack.enter_context(ProcessGroup(logs)), stack, hosts or {}
        self.home, self.fleet = self.group.scratch, self.group.scratch / "fleet"
        self.host, self.port, self.control_port = (
            "10.77.0.1" if hosts else LOOPBACK,
            reserve_port(stack),
            reserve_port(stack),
        )
        self.variables = environment(self.home / "flower") | {"no_proxy": "*", "NO_PROXY": "*"}
        self._relays: dict[str, int] = {}
        self.fewfed(
            "fleet",
            "init",
            self.fleet,
            "--address",
            f"{self.host}:{self.port}",
            "--control-port",
            self.control_port,
        )
        self.start("fleet", [*FEWFED, "fleet", "up", self.fleet, *["--dashboard", 0] * dashboard])

    def start(self, name: str, command: Sequence[object], on: str = SERVER) -> subprocess.Popen[bytes]:
        return self.group.start(name, [*self.hosts.get(on, ()), *map(str, command)], self.variables)

    def call(self, *command: object, on: str = SERVER) -> str:
        words = [*self.hosts.get(on, ()), *map(str, command)]
        return subprocess.check_output(words, env=self.variables, text=True, cwd=self.home, timeout=600)

    def fewfed(self, *words: object) -> str:
        return self.call(*FEWFED, *words)

    def device(self, name: str) -> Path:
        return self.home / name / "device"

    def on_device(self, name: str, verb: str, *words: object) -> str:
        return self.call(self.home / name / "fewfed", "device", verb, self.device(name), *words, on=name)

    def install(self, name: str, *options: object, allow_clear: bool = True) -> None:
        """From a new kit, over any that it has, and start it. In a pod it masks, whatever it allows."""
        if name in self.group.children:
            self.group.stop(name)
        (kit := self.home / "kit.tar.gz").unlink(missing_ok=True)
        self.fewfed("fleet", "add", self.fleet, name, "--board", "pi4", "--out", kit, *options)
        self.call("rm", "-rf", "fewfed-kit")
        self.call("tar", "-xzf", kit)
        self.call("fewfed-kit/install.sh", "--prefix", name, "--environment", sys.prefix, on=name)
        if name not in self._relays:
            self._relays[name] = reserve_port(self._stack)
            self.start(
                f"relay-{name}",
                [
                    sys.executable,
                    Path(__file__).with_name("relay.py"),
                    self.host,
                    self._relays[name],
                    self.port,
                ],
            )
        settings = self.device(name) / "kit.toml"
        settings.write_text(settings.read_text().replace(f":{self.port}", f":{self._relays[name]}"))
        (self.device(name) / "owner.toml").write_text("threads = 1")
        if allow_clear:
            DeviceFolder(self.device(name)).allow_clear()
        self.power_on(name)

    def power_on(self, name: str) -> None:
        self.start(name, [self.home / name / "fewfed", "device", "up", self.device(name)], on=name)

    def cut(self, name: str) -> None:
        self.group.children[f"relay-{name}"].send_signal(signal.SIGUSR1)

    def processes(self, under: str, word: str = "") -> list[psutil.Process]:
        """Those of ours, below the one that we started by that name, with `word` in their command."""
        found = []
        for process in psutil.Process(self.group.children[under].pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if any(word in part for part in process.cmdline()) else []
        return found

    def status(self) -> dict[str, dict]:
        return {
            each["name"]: each
            for each in json.loads(self.fewfed("fleet", "status", self.fleet, "--json"))["devices"]
        }
