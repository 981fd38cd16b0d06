import sys
from importlib.metadata import version

import numpy as np
import pytest
from flwr.app import Error, Message

from fewfed.common.errors import RunError
from fewfed.common.flower import unwrap, wrap
from fewfed.common.messages import Packet
from fewfed.common.recipe.reading import build_recipe
from fewfed.common.recipe.setup import Setup
from fewfed.deploy.engines.inline import InlineGrid
from fewfed.server.costs import Ledger
from fewfed.server.fleet.members import Fleet
from fewfed.strategies.exchange import Exchange

SETUP = Setup.of(build_recipe({"task": {"inputs": "text"}, "data": {"train": "-"}}), "f")
PHASES = {"train": {"cpu_s": 2.0, "flops": 48e9, "peak_rss_bytes": None}}
SOUND = Packet({"phases": PHASES}, {"weights": np.zeros(2)})


def node(name, reply, fewfed=None):
    def answer(message):
        if Packet.from_bytes(unwrap(message.content)).fields["verb"] == "describe":
            described = Packet(
                {
                    "name": name,
                    "version": fewfed or version("fewfed"),
                    "board": "pi4",
                    "gold": name == "server",
                }
            )
            return Message(wrap(described.to_bytes()), reply_to=message)
        if isinstance(reply, Packet):
            return Message(wrap(reply.to_bytes()), reply_to=message)
        return reply and Message(reply, reply_to=message)

    return answer


def train(asked=None, **nodes):
    fleet, ledger = Fleet(InlineGrid([node(*each) for each in nodes.items()]), SETUP, 0.05), Ledger()
    fleet.greet(Ledger())
    exchange = Exchange("train", dict.fromkeys(asked or nodes), Packet(), {"weights": (2,)}, {})
    return fleet.exchange(exchange, [], lambda _: [], ledger), ledger.line()


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (None, "no reply within"),
        (Error(5, "node unavailable"), "error 5"),
        (Packet({"error": "out of disk"}), "out of disk"),
        (Packet({}, {"weights": np.zeros(3)}), "wrong shape"),
        (Packet({}, {"weights": np.array([0, np.nan])}), "not finite"),
    ],
)
def test_a_faulty_device_is_left_out_with_its_reason(reply, reason):
    replies, line = train(a=SOUND, b=reply)
    assert list(replies) == ["a"]
    assert [record["contributed"] for record in line["devices"]] == [True, False]
    assert reason in line["devices"][1]["excluded"]


def test_the_run_fails_when_every_device_has():
    with pytest.raises(RunError, match="Every device has failed"):
        train(a=None, b=None, server=SOUND)


def test_the_run_fails_when_nobody_can_train_on_the_gold_labels():
    assert list(train(a=SOUND, server=None)[0]) == ["a"]
    with pytest.raises(RunError, match="Every holder of gold labels has failed"):
        train(["server"], a=SOUND, server=None)


def test_another_version_is_refused_by_name():
    with pytest.raises(RunError, match=r"a runs fewfed 0\.0\.1"):
        Fleet(InlineGrid([node("a", SOUND, "0.0.1")]), SETUP, 1).greet(Ledger())


def test_costs_sum_over_devices_and_leave_the_server_out():
    _, line = train(a=SOUND, b=SOUND, server=SOUND)
    assert (line["device_cpu_s"], line["peak_rss_bytes"]) == (4, None)
    assert line["modelled_s"] == pytest.approx(2, abs=0.01)  # in parallel, at 24 GFLOP/s
    assert line["energy_j"] == pytest.approx(2 * 2 * 7.2, abs=0.01)


def test_an_opened_message_lets_go_of_its_payload():
    payload = bytes(1000)
    unheld, content = sys.getrefcount(payload), wrap(payload)
    unwrap(content)
    assert sys.getrefcount(payload) == unheld
