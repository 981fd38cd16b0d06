import gc
import os
import sys

import pytest
from hypothesis import settings

import fewfed
from fewfed.deploy.cli.main import main
from fewfed.deploy.simulation.tiny import write_model, write_project

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left to run them alone at the end."""
    items.sort(key=lambda item: (item.name != "test_two_months", not item.get_closest_marker("system")))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks torch's million objects


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def recipe(tmp_path):
    """A tiny model, 120 texts of 3 classes, 24 labels and 2 devices."""
    return write_project(tmp_path, method="fedavg", rounds=2)


@pytest.fixture
def run(recipe, tmp_path):
    """Run the tiny recipe inline, with overrides."""

    def run(*overrides, out="run", **options):
        return fewfed.run(recipe, tmp_path / out, engine="inline", overrides=overrides, quiet=True, **options)

    return run


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process. It gives the exit status, the output and the errors."""

    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["fewfed", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return cli


@pytest.fixture(scope="session", autouse=True)
def graph_cache(tmp_path_factory):
    """Or the tests would fill the user's own."""
    os.environ["FEWFED_CACHE"] = str(tmp_path_factory.mktemp("graphs"))
