"""`fewfed device up` under an operator's SuperLink."""

import json
from contextlib import ExitStack, closing

import grpc
import psutil
import pytest
from helpers import FEWFED, lines_of, wait_until

import fewfed
from fewfed.client.storage.store import Store
from fewfed.common.flower import commands as flower
from fewfed.common.flower.control import listening
from fewfed.deploy.processes.group import ProcessGroup, alive, environment, reserve_port

pytestmark = pytest.mark.system
RECIPE = """method = "ode"
model = "linear"
rounds = 2
threads = 1
task = { inputs = ["x"], labels = { low = "low", high = "high" } }
stream.capacity = 6
update = { epochs = 1000, rate = 0.1 }"""


def test_a_worker_is_fed_while_it_trains_and_keeps_its_buffer_when_killed(tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(RECIPE)
    with ProcessGroup(tmp_path) as group, ExitStack() as ports:
        device, variables = group.scratch / "device", environment(group.scratch / "home")
        fleet_port, control_port = reserve_port(ports), reserve_port(ports)
        up = [FEWFED, "device", "up", device, "--recipe", recipe, "--insecure", "--allow-clear"]
        up += ["--superlink", f"{flower.LOOPBACK}:{fleet_port}"]
        run = [FEWFED, "run", recipe, "--out", tmp_path / "run", "--superlink", str(control_port), "--resume"]

        def feed(values):
            rows = [{"x": value, "label": "high" if value > 50 else "low"} for value in values]
            with grpc.insecure_channel(f"unix:{device}/worker.sock") as channel:
                call = channel.unary_unary("/fewfed.Worker/Feed")
                return json.loads(call(json.dumps(rows).encode(), wait_for_ready=True, timeout=120))

        def buffer():
            with closing(Store(device)) as store:
                return {each: (store.inputs(each, ["x"]), label) for each, label in store.gold().items()}

        stock = ["flower-superlink", "--insecure", "--isolation", "process", "--port", str(control_port)]
        stock += ["--host", flower.LOOPBACK, "--fleet-api-address", f"{flower.LOOPBACK}:{fleet_port}"]
        group.start("superlink", stock, variables)
        supervisor = psutil.Process(group.start("device", up, variables).pid)
        wait_until(lambda: listening(control_port))
        stock = ["flower-superexec", "--insecure", f"--runtime-api-address={flower.LOOPBACK}:{control_port}"]
        group.start("server", stock, variables | {"TMPDIR": str(tmp_path)})
        assert feed(range(100)) == {"judged": 100, "stored": 6}
        launcher = group.start("run", run, variables)

        wait_until((device / "progress").exists)  # it is training
        assert feed(range(100)) == {"judged": 100, "stored": 6}
        assert (device / "progress").exists()
        before = buffer()
        [worker] = [each for each in supervisor.children() if "fewfed.client.worker" in each.cmdline()]
        worker.kill()
        assert feed([]) == {"judged": 0, "stored": 6}  # from the worker that took its place
        assert buffer() == before

        assert launcher.wait(240) == 0  # it asked again
        assert [line["stage"] for line in lines_of(tmp_path / "run")] == ["scale", "stream", "stream"]
        answers = fewfed.load(tmp_path / "run").predict([{"x": 0}, {"x": 100}])
        assert [row["prediction"] for row in answers] == ["low", "high"]

        before, children = buffer(), supervisor.children(recursive=True)
        supervisor.kill()
        wait_until(lambda: not any(alive(each.pid) for each in children), 10)
        group.start("device", up, variables)
        assert feed([])["stored"] == 6 and buffer() == before
