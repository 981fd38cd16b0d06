"""Real devices that are fed, on an inline grid."""

import json

from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.recipe.reading import build_recipe
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.up import settings_for
from fewfed.deploy.engines.fleet import SuperLink
from fewfed.server.driver import Driver
from fewfed.server.run.job import Joining

TASK = {"inputs": ["x"], "labels": {"a": "a", "b": "b"}}
TABLE = {"method": "fedavg", "model": "linear", "rounds": 4, "threads": 1, "task": TASK}
ROWS = json.dumps([{"x": 0, "label": "a"}, {"x": 1, "label": "b"}]).encode()


class Link(SuperLink):
    """Stands in for a SuperLink."""

    def __init__(self, nodes, regroup=False):
        super().__init__(None, Joining(awaited=len(nodes), wait_s=0, real=True, regroup=regroup))
        self.nodes = nodes

    def check(self, dataset, classifiers):
        pass

    def run(self, folder, job, classifiers):
        Driver(folder, job, InlineGrid(self.nodes), classifiers).run()


def device_named(path, name, rows=b"[]", owner='allow_clear = ["all"]'):
    (path / "owner.toml").write_text(owner + "\n")
    settings = settings_for(DeviceFolder(path), build_recipe(TABLE), name, "pi4")
    made = Device(settings.model_copy(update={"identity": path.name}), ModelCache(), None)
    LocalApi(made).feed(rows)
    return made
