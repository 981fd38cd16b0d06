"""The fleet tutorial's machines, in this process. A grid stands for Flower, and a folder for each board."""

import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

from fewfed.client.device import Device
from fewfed.client.model_cache import ModelCache
from fewfed.common.flower.grid import InlineGrid
from fewfed.deploy.device.up import _claim
from fewfed.deploy.engines.inline import node_of
from fewfed.deploy.fleet.dashboard import dashboard
from fewfed.deploy.simulation.emulated import settings_of
from fewfed.server.driver import Driver
from fewfed.server.fleet.service import FleetService


class TutorialFleet:
    def __init__(self, stack, monkeypatch, step):
        """`step` carries out a command of fewfed's."""
        self._stack, self._monkeypatch, self._step = stack, monkeypatch, step
        self._grid, self._nodes, self.started = InlineGrid([]), {}, []
        stand_ins = {
            "fleet.up.up": self._fleet_up,
            "device.up.up": self._device_up,
            "device.up._LONGEST_SOCKET_PATH": 1000,  # none is opened
            "engines.fleet.SuperLink.run": self._run,
            "doctor.examination.link_findings": lambda _: [],  # the tutorial's address is not ours to dial
            "doctor.examination.machine_findings": lambda *_, **__: [],
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(f"fewfed.deploy.{name}", stand_in)

    def steps_with(self, name):
        """A step that takes this board for the tutorial's first."""
        (root := Path(name).resolve()).joinpath("srv").mkdir(parents=True, exist_ok=True)
        shutil.copy("new.csv", root / "srv")
        self._monkeypatch.setenv("FEWFED_DEVICE", str(root / "device"))

        def moved(text):
            return text.replace("/srv", f"{root}/srv").replace("/var/lib/fewfed", f"{root}/device")

        def step(words):
            match [moved(word.replace("phone-a", name)) for word in words]:
                case ["sudo", "fewfed-kit/install.sh" as installer]:
                    subprocess.run([installer, "--prefix", root, "--environment", sys.prefix], check=True)
                    (root / "device/kit.toml").write_text(moved((root / "device/kit.toml").read_text()))
                    return self._step(["fewfed", "device", "up", root / "device"])  # as its service does
                case ["sudo", "-u", "fewfed", "fewfed", *rest] | ["fewfed" | "a/fewfed", *rest]:
                    return self._step(["fewfed", *rest])
                case ["sudo", *command] | [*command]:
                    subprocess.run(shlex.join(command).replace("'&&'", "&&"), shell=True, check=True)
                    return ""

        return step

    def _fleet_up(self, folder, _say, **_):
        for node, record in enumerate(folder.enrolled().values(), 2):
            self._nodes[record.name] = record.node = node
            folder.save(record)
        self.dashboard, over = self._stack.enter_context(dashboard(folder, 0)), threading.Event()

        def serve():
            service = FleetService(folder, self._grid)
            with folder.lock("up"), folder.lock("service"):
                while not over.wait(0.1):
                    service.tick()

        (thread := threading.Thread(target=serve)).start()
        self._stack.callback(thread.join)
        self._stack.callback(over.set)

    def _device_up(self, folder, settings, _uplink, _say):
        _claim(folder, settings, self._stack)
        own = folder.read_settings().model_copy(update={"system": folder.path / "none", "threads": 1})
        self._grid.nodes[self._nodes[own.name]] = node_of(Device(own, ModelCache(), None))
        self.started.append(own.name)

    def _run(self, folder, job, models):
        [server] = (Device(settings, ModelCache(), None) for settings in settings_of(folder, job))
        grid = InlineGrid([])
        grid.nodes = dict(self._grid.nodes)
        Driver(folder, job, grid, models, lambda request, _: server.answer(request)).run()
