"""The server with devices that are fed, on an inline grid."""

import pytest
from helpers import lines_of
from link import ROWS, TABLE, Link, device_named

from fewfed import InputError, RunError
from fewfed.client.local_api import LocalApi
from fewfed.common.recipe.reading import build_recipe
from fewfed.deploy.engines.inline import node_of
from fewfed.deploy.workflows.run import launch


@pytest.fixture
def device(tmp_path_factory):
    return lambda *arguments: device_named(tmp_path_factory.mktemp("d"), *arguments)


@pytest.fixture
def train(tmp_path):
    def train(*nodes, table=TABLE):
        return launch(build_recipe(table), tmp_path / "run", Link(nodes), resume=True)

    return train


def test_a_device_that_is_first_fed_during_the_run_takes_part(device, train, tmp_path):
    early, late = node_of(device("early", ROWS)), device("late")

    def feeding(message):
        if lines_of(tmp_path / "run"):
            LocalApi(late).feed(ROWS)
        return early(message)

    train(feeding, node_of(late))
    assert [each["name"] for each in lines_of(tmp_path / "run")[-1]["devices"]] == ["early", "late"]


def test_a_run_with_nothing_to_learn_from_stops_and_can_be_resumed(device, train):
    empty = device("server")
    with pytest.raises(RunError, match="No device holds a labelled example"):
        train(node_of(empty))
    LocalApi(empty).feed(ROWS)
    assert train(node_of(empty))["rounds"] == 5


def test_two_devices_cannot_share_a_name(device, train):
    with pytest.raises(RunError, match="Two devices are called pi"):
        train(node_of(device("pi", ROWS)), node_of(device("pi", ROWS)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": {"inputs": ["x"]}}, "must give the classes"),
        ({"data": {"train": "a.csv"}}, "Remove data.train"),
    ],
)
def test_a_recipe_for_real_devices_has_a_whole_task_and_no_data(train, changes, message):
    with pytest.raises(InputError, match=message):
        train(table=TABLE | changes)
