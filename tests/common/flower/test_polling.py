"""Long polling, with stand-ins for Flower's calls and for the clock."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from fewfed.common.flower import polling


def poll_of(node):
    return None, SimpleNamespace(node=SimpleNamespace(node_id=node)), None


def message_to(node):
    return None, SimpleNamespace(metadata=SimpleNamespace(dst_node_id=node))


def test_a_held_poll_ends_with_its_own_nodes_message_and_does_not_take_it(monkeypatch):
    monkeypatch.setattr(polling, "POLL_S", 60)
    polls, waiting, pulled = polling.HeldPolls(), {1: [], 2: []}, threading.Semaphore(0)

    def pull(_, request, __):
        taken, waiting[request.node.node_id] = waiting[request.node.node_id], []
        pulled.release()
        return SimpleNamespace(messages_list=taken)

    poll = polls.holding(pull)
    store = polls.announcing(lambda _, message: waiting[message.metadata.dst_node_id].append("m") or "id")
    with ThreadPoolExecutor() as pool:
        first, second = (pool.submit(poll, *poll_of(node)) for node in waiting)
        assert pulled.acquire(timeout=30) and pulled.acquire(timeout=30)
        assert store(*message_to(1)) == "id"
        assert first.result(30).messages_list == [] and not second.done()
        assert poll(*poll_of(1)).messages_list == ["m"]
        store(*message_to(2))


def test_a_superlink_with_no_thread_to_spare_holds_no_poll(monkeypatch):
    monkeypatch.setattr(threading.Event, "wait", lambda *_: pytest.fail("it was held"))
    polling.HeldPolls(most=0).holding(lambda *_: SimpleNamespace(messages_list=[]))(*poll_of(1))


@pytest.mark.parametrize(
    ("answers", "polled_at"),
    [
        ([(3, None)] * 4, [0, 3, 6, 9]),  # idle, and held
        ([(0, None)] * 4, [0, 0, 3, 6]),  # idle, on a stock SuperLink
        ([(3, None), (1, None), (0, 7), (1, None), (0, 7)], [0, 3, 4, 4, 5]),  # work flows
    ],
)
def test_a_node_polls_again_at_once_only_when_a_message_may_wait(monkeypatch, answers, polled_at):
    passed, polls = [], []
    monkeypatch.setattr(polling, "time", SimpleNamespace(monotonic=lambda: sum(passed), sleep=passed.append))

    def poll(held_s, run):
        polls.append(sum(passed))
        passed.append(held_s)
        return run

    paced = polling.paced(poll)
    assert [paced(held_s=held_s, run=run) for held_s, run in answers] == [run for _, run in answers]
    assert polls == polled_at
