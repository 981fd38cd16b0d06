"""Who counts in an exchange, with stand-ins for devices."""

import sys
import time
from importlib.metadata import version

import numpy as np
import pytest
from flwr.app import Error, Message

from fewfed.common.errors import RunError
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.flower.messages import unwrap, wrap
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.fedavg import Train
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import PROTOCOL, Payload
from fewfed.common.recipe.reading import build_recipe
from fewfed.common.recipe.schema import Merge, Round
from fewfed.server.clients import transport as transport
from fewfed.server.clients.admission import Admission
from fewfed.server.clients.manager import ClientManager
from fewfed.server.clients.pods import Cohort
from fewfed.server.clients.transport import Transport
from fewfed.server.run.costs import Ledger
from fewfed.server.run.job import Joining
from fewfed.strategies.core.exchange import Exchange, Query
from fewfed.strategies.core.merge import Merged

SETUP = ClientConfig.of(build_recipe({"task": {"inputs": "text"}, "data": {"train": "-"}}), "f")
PHASES = {"train": {"cpu_s": 2.0, "flops": 48 * 10**9, "peak_rss_bytes": None}}


REQUEST = Train(epochs=1, examples="gold", hold_out=False, gold_weight=1, progress=0)


def query_of(names):
    return Query(REQUEST, ModelRef.of(SETUP), Parameters(weights=np.ones(2)), dict.fromkeys(names))


def update(weights=(1.0, 1.1), count=5, arrays=None, **fields):
    sound = {"phases": PHASES, "gold": 5, "pool": 5, "zeros": ["loss", "statistics"]}
    figures = dict.fromkeys(["count", "share"], np.array(float(count)))
    return Payload(sound | fields, {"delta": count * (np.array(weights) - 1), **figures, **(arrays or {})})


def node(name, reply, **described):
    def answer(message):
        if Payload.from_bytes(unwrap(message.content)).fields["verb"] == "describe":
            usual = {
                "name": name,
                "version": version("fewfed"),
                "protocol": PROTOCOL,
                "board": "pi4",
                "gold": int(name == "server"),
            }
            return Message(wrap(Payload(usual | described).to_bytes()), reply_to=message)
        content = reply() if callable(reply) else reply
        if isinstance(content, Payload):
            return Message(wrap(content.to_bytes()), reply_to=message)
        return content and Message(content, reply_to=message)

    return answer


class Rig:
    def __init__(self, nodes, joining=None, **rules):
        self.grid, self.said = InlineGrid(nodes), []
        rules = Round(**{"deadline_s": 0.05} | rules)
        joining, say = joining or Joining(), self.said.append
        self.fleet = ClientManager(
            Transport(self.grid), SETUP, rules, joining, say, lambda _: 0, Admission(Cohort(), joining, say)
        )
        self.joined = self.fleet.gather(Ledger())

    def train(self, asked=None, enough=None, summed=False):
        exchange, ledger = Exchange([query_of(asked or self.joined)], summed, enough), Ledger()
        [self.answer] = self.fleet.exchange(exchange, [], lambda _: [], ledger)
        return self.answer.senders, ledger.line()


def train(asked=None, **nodes):
    return Rig([node(*each) for each in nodes.items()]).train(asked)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (None, "no reply within"),
        (Error(5, "node unavailable"), "it went offline"),
        (Error(3, "message unavailable"), "no reply in time"),
        (Error(8, "the app crashed"), "error 8: the app crashed"),
        (Payload({"error": "out of \x1bdisk"}), "out of disk"),
        (Payload([1]), "unreadable"),
        (update(np.zeros(3)), "wrong shape"),
        (update([0, np.nan]), "not finite"),
        (update([50.0, 0]), "absurdly large"),
        (update(count=10**6), "counts were impossible"),
        (update(count=-1), "counts were impossible"),
        (update(count=10**12, gold=10**12), "counts were impossible"),
        (update(gold="many"), "unreadable"),
        (update(arrays={"share": np.array(500.0)}), "counts were impossible"),
        (update(zeros=["statistics"]), "wrong shape"),
        (update(snapshot="a" * 300), "unreadable"),
        (update(flops_per_s=1), "unreadable"),
        (update(arrays={"delta": np.ones(2, np.float16)}), "wrong shape"),
        (update(status=1.5), "status was impossible"),
        (update(arrays={"extra": np.zeros(10**6)}), "too large"),
    ],
)
def test_a_faulty_device_is_left_out_with_its_reason(reply, reason):
    replies, line = train(a=update(), b=reply)
    assert list(replies) == ["a"]
    assert [record["contributed"] for record in line["devices"]] == [True, False]
    assert reason in line["devices"][1]["excluded"]


def test_a_device_with_more_to_learn_is_not_taken_for_absurd():
    assert list(train(a=update([1.0, 1.0]), b=update([1.0, 1.0]), c=update([1.0, 1.5]))[0]) == ["a", "b", "c"]
    assert list(train(a=update(), b=update([1.0, 6.0], count=500, gold=500))[0]) == ["a", "b"]


def test_a_meter_that_talks_nonsense_costs_only_its_figures():
    replies, line = train(a=update(), b=update(phases={"train": {"cpu_s": "long"}}))
    assert (list(replies), line["device_cpu_s"]) == (["a", "b"], 2)


def test_the_run_fails_when_every_device_has():
    with pytest.raises(RunError, match="Every device has failed"):
        train(a=None, b=None, server=update())


def test_the_run_fails_when_nobody_can_train_on_the_gold_labels():
    assert list(train(a=update(), server=None)[0]) == ["a"]
    with pytest.raises(RunError, match="Every device with labels has failed"):
        train(["server"], a=update(), server=None)


def test_real_devices_that_are_all_away_are_asked_again(monkeypatch):
    monkeypatch.setattr("fewfed.server.clients.manager._RETRY_S", 0)
    answers = iter([Error(5, "unavailable"), Payload({"error": "it is hot", "absent": True}), update()])
    assert list(Rig([node("a", lambda: next(answers))], Joining(real=True)).train()[0]) == ["a"]


def test_misfits_are_named_together_and_a_late_one_ends_nothing():
    nodes = [
        node("a", update()),
        node("b", None, version="0.0.1"),
        node("c", None, misfit="its data has no column"),
    ]
    with pytest.raises(
        RunError, match=r"b runs fewfed 0\.0\.1 .*and the server .*\nc does not fit this run: its data"
    ):
        Rig(nodes)
    rig = Rig(nodes, Joining(skip_misfits=True, roster={2: "alpha", 99: "absent"}))
    rig.grid.nodes |= {7: node("d", update()), 8: node("alpha", update()), 9: node("e", None, version="9")}
    assert (list(rig.joined), list(rig.fleet.greet(Ledger()))) == (["alpha"], ["d"])
    assert ["'absent'" in rig.said[2], "Two devices" in rig.said[3], "e runs" in rig.said[4]] == [True] * 3


def test_a_device_that_has_left_is_not_waited_for():
    rig = Rig([node("a", update()), node("b", None)], deadline_s=3600)
    del rig.grid.nodes[3]
    assert rig.train()[1]["devices"][1]["excluded"] == "it is offline"


def test_a_round_with_extra_devices_ends_without_the_slow_one(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    replies, line = Rig(
        [node("a", update()), node("b", None), node("c", update())], deadline_s=3600, extra=1
    ).train(enough=2)
    assert list(replies) == ["a", "c"] and "enough replies" in line["devices"][1]["excluded"]


@pytest.mark.parametrize(("quorum", "counted"), [(2, 2), (3, 0), (0.6, 2), (1.0, 0)])
def test_a_round_without_its_quorum_counts_nobody(quorum, counted):
    rig = Rig([node("a", update()), node("b", Error(5, "gone")), node("c", update())], quorum=quorum)
    for _ in range(4):
        replies, line = rig.train(enough=3)
        assert len(replies) == sum(record["contributed"] for record in line["devices"]) == counted
    if not counted:
        with pytest.raises(RunError, match="lacked the quorum of 3"):
            rig.train(enough=3)


def test_a_late_reply_is_collected_and_never_used():
    late = []
    answers = iter([None, update([1.0, 1.2])])
    answer = node("b", lambda: next(answers))
    rig = Rig([node("a", update()), lambda message: late.append(message) or answer(message)])
    rig.train()
    rig.grid._replies[late[-1].metadata.message_id] = Message(
        wrap(update([1.0, 0.9]).to_bytes()), reply_to=late[-1]
    )
    assert rig.train() and rig.answer.replies["b"].delta[1] == pytest.approx(1) and not rig.grid._replies


@pytest.mark.parametrize("held_bytes", [40, 10**6])
def test_a_sum_is_of_the_sound_replies_whether_or_not_they_wait_on_disk(monkeypatch, held_bytes):
    monkeypatch.setattr(transport, "_HELD_BYTES", held_bytes)
    rig = Rig(
        [
            node("bad", update([0, np.inf])),
            *(node(f"d{at}", update([1 + at / 64, 1], at)) for at in (1, 2, 3)),
        ]
    )
    assert list(rig.train(summed=True)[0]) == ["d1", "d2", "d3"] and not hasattr(rig.answer, "replies")
    assert (rig.answer.sums.count, rig.answer.sums.delta.tolist()) == (6, [14 / 64, 0])


@pytest.mark.parametrize(("rule", "merged"), [("mean", 206), ("median", 10), ("trimmed", 29 / 3)])
def test_merge_rules(rule, merged):
    rig = Rig([node(str(value), update([1, 1 + value / 1e4])) for value in (1000, 1, 10, 17, 2)])
    rig.train()
    weights = Merged.of_each(query_of([]), rig.answer, Merge(rule=rule)).model.weights
    assert 1e4 * (weights[1] - 1) == pytest.approx(merged)


def test_costs_sum_over_devices_and_leave_the_server_out():
    _, line = train(a=update(), b=update(), server=update())
    assert (line["device_cpu_s"], line["peak_rss_bytes"]) == (4, None)
    assert line["modelled_s"] == pytest.approx(2, abs=0.01)  # in parallel, at 24 GFLOP/s
    assert line["energy_j"] == pytest.approx(2 * 2 * 7.2, abs=0.01)


def test_an_opened_message_lets_go_of_its_payload():
    payload = bytes(1000)
    unheld, content = sys.getrefcount(payload), wrap(payload)
    unwrap(content)
    assert sys.getrefcount(payload) == unheld


def test_a_run_waits_for_a_device_whose_worker_is_restarting(monkeypatch):
    monkeypatch.setattr("fewfed.server.clients.manager._RETRY_S", 0)
    away = [Payload.failure("its worker did not answer", absent=True)] * 2

    def restarting(message):
        return Message(wrap(away.pop().to_bytes()), reply_to=message) if away else node("b", None)(message)

    assert list(Rig([node("a", None), restarting], Joining(awaited=2, real=True)).joined) == ["a", "b"]
