"""A device that is fed."""

import json
import os
import subprocess
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import FEWFED

from fewfed import InputError, RunError
from fewfed.client.device import Device
from fewfed.client.local_api import LocalApi
from fewfed.client.model_cache import ModelCache
from fewfed.client.storage.store import Store
from fewfed.common.backends.torch.build import build_classifier
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.worker_socket import serve
from fewfed.common.recipe.reading import build_recipe
from fewfed.common.stats.spread import mean_and_spread
from fewfed.deploy.device.feed import feed
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.up import settings_for
from fewfed.deploy.simulation.tiny import TOPICS

RECIPE = {
    "method": "ode",
    "model": "linear",
    "threads": 1,
    "task": {"inputs": ["x", "y"], "labels": {"a": "a", "b": "b"}},
    "stream": {"capacity": 4},
    "keep": {"rule": "valuable"},
}
TRAINING = {"epochs": 5, "hold_out": False, "examples": "all", "gold_weight": 1, "progress": 0}


def rows(values, label="a"):
    return [{"x": value, "y": 1, "label": label} for value in values]


def count_and_mean(board):
    sums = board.ask("scale").arrays
    return sums["counts"][0], mean_and_spread(**sums)[0, 0]


class Board:
    def __init__(self, path, table=RECIPE, overrides=()):
        self.folder, self.table = DeviceFolder(path), table
        self.folder.allow_clear()
        self.settings = settings_for(self.folder, build_recipe(table, overrides), "a", "pi4")
        self.folder.write_settings(self.settings)
        own = self.settings.own
        self.model = build_classifier(self.settings.model, own.task, own.tune).loaded()
        self.restart()

    def restart(self):
        self.device = Device(self.settings, ModelCache(), None)

    def feed(self, rows):
        return json.loads(LocalApi(self.device).feed(json.dumps(rows).encode()))

    def ask(self, verb, *overrides, wanted=lambda: True, clock=1, **arrays):
        recipe = build_recipe(self.table | {"task": self.settings.own.task.model_dump()}, overrides)
        setup = ClientConfig.of(recipe, self.settings.model.fingerprint).model_dump()
        fields = {"verb": verb, "setup": setup, "turn": 0, "snapshot": None, "keep": [], "clock": clock}
        request = Payload(fields | TRAINING, self.model | arrays)
        return Payload.from_bytes(self.device.answer(request.to_bytes(), wanted))

    def stored(self, column="x"):
        with closing(Store(self.folder.path)) as store:
            ids = sorted([*store.gold(), *store.pool().tolist()])
            return [json.loads(store.inputs(each, [column])[0])[0] for each in ids]


@pytest.fixture
def board():
    with tempfile.TemporaryDirectory() as folder:  # short enough for a socket
        yield Board(Path(folder))


@pytest.fixture
def served(board):
    server = serve(board.folder.socket, board.device.answer, {"Feed": LocalApi(board.device).feed})
    yield board
    server.stop(0).wait()


def test_it_keeps_the_most_valuable_across_restarts(board):
    # Under zero weights, this direction values an example of class a at x / 2.
    board.ask("listen", weights=np.zeros(6, np.float32), direction=np.array([0, 0, -1, 0, 0, 0], np.float32))
    for values in ([5, 1, 9], [2, 8], [7, 3, 0]):
        reply = board.feed(rows(values))
        board.restart()
    assert reply == {"judged": 3, "stored": 4}
    assert board.stored() == [5, 9, 8, 7]


def test_before_any_run_it_samples_and_measures_the_scale_of_every_arrival(board):
    for start in range(0, 400, 100):
        board.feed(rows(range(start, start + 100)))
    assert len(board.stored()) == 4 and min(board.stored()) < 300
    assert count_and_mean(board) == pytest.approx([404, 199.5], abs=2)
    assert count_and_mean(board) == pytest.approx([4, np.mean(board.stored())])


def test_a_queue_forgets_the_first_sample(board):
    board.feed(rows(range(100)))
    board.ask("listen", "keep.rule=fifo")
    board.feed(rows(range(100, 110)))
    assert board.stored() == [106, 107, 108, 109]


def test_a_backlog_counts_in_each_runs_own_rounds(board):
    board.feed(rows(range(30)) + rows(range(10), "b"))
    assert board.ask("listen", clock=2).arrays["velocities"].tolist() == [15, 5]
    assert board.ask("listen", clock=1).arrays["velocities"] == pytest.approx([30, 10], rel=0.02)


def test_the_first_model_keeps_no_guess_that_it_is_unsure_of(board):
    board.feed(rows([1]) + rows(range(50), None))
    assert len(board.stored()) == 4
    board.ask("listen", weights=np.zeros(6, np.float32))
    assert board.stored() == [1]


def test_a_class_that_the_plan_has_never_met_is_stored(board):
    board.feed(rows([1, 2]))
    board.ask("listen", quotas=np.array([4, 0]))
    board.feed(rows([7], "b"))
    board.restart()
    board.feed(rows([8], "b"))
    assert board.stored() == [1, 2, 7, 8]


def test_the_server_can_lower_the_owners_capacity_and_not_raise_it(board):
    for capacity, stored in [(50, 4), (2, 2)]:
        board.ask("listen", f"stream.capacity={capacity}")
        assert board.feed(rows(range(60)))["stored"] == stored
    assert "only in emulation" in board.ask("listen", "keep.rule=all", "keep.plan=false").fields["error"]
    assert "other columns" in board.ask("listen", "task.inputs=x").fields["error"]


def test_a_label_of_an_unknown_class_waits_for_a_run_that_has_it(board):
    assert board.feed(rows([1]) + rows([2], "b") + rows([3], "C"))["unknown_labels"] == ["C"]
    board.ask("listen")
    assert board.stored() == [1, 2]
    board.restart()
    three = {"weights": np.zeros(9, np.float32)}
    assert (board.ask("listen", "task.labels.c=c", **three).arrays["velocities"] > 0).all()
    assert board.stored() == [1, 2, 3]
    board.ask("listen")
    assert board.stored() == [1, 2]
    assert board.ask("rehearse", "task.labels.d=d", "task.renamed.c=d", **three).fields["gold"] == 3


def test_arrivals_are_judged_during_training_and_leave_it_undisturbed(board):
    board.feed(rows([1, 2]) + rows([3, 4], "b"))
    alone, replies = board.ask("rehearse", "keep.rule=fifo", "keep.plan=false"), []
    producer = threading.Thread(target=lambda: replies.append(board.feed(rows([9] * 8, None))))

    def wanted():
        if producer.ident is None:
            producer.start()
            while not board.device.turns.awaited:
                time.sleep(0.001)
        else:
            producer.join(30)
            assert replies
        return True

    fed = board.ask("rehearse", "keep.rule=fifo", "keep.plan=false", wanted=wanted)
    assert replies == [{"judged": 8, "stored": 4}] and board.stored() == [1, 2, 3, 4]
    assert np.array_equal(fed.arrays["delta"], alone.arrays["delta"])
    assert fed.arrays["delta"].any()


def test_unlabelled_texts_fill_only_the_room_that_gold_leaves(tiny_model, board):
    task = {"template": "{text} it is {mask}", "labels": {topic: topic for topic in TOPICS}}
    table = RECIPE | {"model": str(tiny_model), "task": task, "label": {"threshold": 0.01}}
    board = Board(board.folder.path, table, ["tune.layers=2"])
    board.ask("listen", "tune.layers=2", direction=np.ones_like(board.model["weights"]))
    board.feed([{"text": "fig", "label": "fruit"}, *({"text": word} for word in TOPICS["animal"])])
    reply = board.ask("rehearse", "tune.layers=2").fields
    assert (reply["gold"], reply["pool"]) == (1, 3)


def test_arrivals_that_are_not_stored_are_summed_once_and_never_a_few_alone(tiny_model, board):
    task = {"template": "{text} it is {mask}", "labels": {topic: topic for topic in TOPICS}}
    table = RECIPE | {"model": str(tiny_model), "task": task, "tune": {"depth": 3}}
    board = Board(board.folder.path, table)
    head = {
        "head_weight": np.zeros((3, 64)),
        "head_bias": np.array([0, 50.0, 0]),
        "tallied": np.array([3, 1]),
    }

    def summed(fed):
        board.feed([{"text": "cat " * (1 + at)} for at in range(fed)])
        board.restart()
        reply = board.ask("tally", **head)
        assert not reply.error
        return reply.arrays["rows"][:, :, -1].round().tolist() if reply.arrays else None

    assert [summed(fed) for fed in (0, 7, 3, 1)] == [None, None, [[0, 10, 0]] * 2, None]
    assert board.ask("tally", **head).fields["pool"] == 4


def test_without_a_stream_every_row_is_stored(board):
    table = {key: value for key, value in RECIPE.items() if key not in ("stream", "keep")}
    board = Board(board.folder.path, table | {"method": "fedavg"})
    assert board.feed(rows(range(9)) + rows([9], ""))["stored"] == 10
    assert board.ask("train").arrays["count"] == 9
    assert "has no stream" in board.ask("listen", "method=ode").fields["error"]


@pytest.mark.parametrize(
    ("request_rows", "message"),
    [
        (rows([1, "1,450"]), "row 2, column 'x'"),
        ([{"x": 1}], "no column 'y'"),
        ({"x": 1}, "JSON list"),
        (rows(range(1001)), "at most 1,000"),
    ],
)
def test_a_bad_request_changes_nothing(board, request_rows, message):
    with pytest.raises(InputError, match=message):
        board.feed(request_rows)
    assert board.stored() == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.csv", "\ufeffMy sensor\r\n\r\nX;Y ;Label\r\n1,5;2;A\r\n;;\r\n2,5;2;\r\n"),
        ("rows.jsonl", '{"x": 1.5, "y": 2, "label": "a"}\n\n{"x": 2.5, "y": 2}\n'),
    ],
)
def test_files_as_people_save_them(served, tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    fed = feed(served.folder, str(tmp_path / name), "utf-8", print)
    assert (fed.judged, fed.labelled, served.stored()) == (2, 1, [1.5, 2.5])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("late.csv", "x;y\n" + "1,250;1\n" * 256 + "0,125;1\n"),
        ("early.csv", "x;y\n" + "0,125;1\n" * 256 + "1,250;1\n"),
        ("gap.jsonl", '{"x": 0.125, "y": 1}\n' * 256 + '{"x": 1.25}\n'),
    ],
    ids=lambda each: each[:5],
)
def test_a_row_reads_the_same_wherever_the_batches_fall(served, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert feed(served.folder, str(tmp_path / name), "utf-8", print).judged == 257
    assert set(served.stored()) <= {0.125, 1.25}


def test_feeding_names_a_bad_cell_and_a_row_with_no_input(served, tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n1,ERR\nNA,NA\n3,4\n")
    said = []
    assert feed(served.folder, str(tmp_path / "rows.csv"), "utf-8", said.append).judged == 2
    assert served.stored() == [1, 3]
    assert "row 2, column 'y': 'ERR'" in said[0] and "no input" in said[1]
    assert "'ERR'" in served.feed([{"x": 5, "y": "ERR"}])["skipped"][0]


def test_a_stream_of_words_serves_a_run_with_more_words(board):
    table = RECIPE | {"task": RECIPE["task"] | {"categories": {"x": ["eco", "boost"]}}}
    board = Board(board.folder.path / "words", table)
    board.feed(rows(["ECO", "boost", "turbo", "turbo"]))
    assert mean_and_spread(**board.ask("scale").arrays)[0].tolist() == [0.5, 0.5, 1]
    more = 'task.categories.x=["eco", "boost", "turbo"]'
    later = board.settings.own.task.model_copy(update={"categories": {"x": ["eco", "boost", "turbo"]}})
    board.model = build_classifier(board.settings.model, later, board.settings.own.tune).loaded()
    assert mean_and_spread(**board.ask("scale", more).arrays)[0].tolist() == [0.25, 0.25, 0.5, 1]
    assert "error" not in board.ask("listen", more).fields
    assert board.feed(rows(["turbo"]))["judged"] == 1


def test_a_pipe_is_read_once(served):
    reading, writing = os.pipe()
    os.write(writing, b"x,y\n3,1\n")
    os.close(writing)
    assert feed(served.folder, f"/dev/fd/{reading}", "utf-8", print).judged == 1
    os.close(reading)


def test_a_file_with_a_late_fault_is_not_fed_in_part(served, tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n" + "1,2\n" * 600 + "1,[2 3]\n")
    with pytest.raises(InputError, match=r"row 602.*No row was taken"):
        feed(served.folder, str(tmp_path / "rows.csv"), "utf-8", print)
    assert served.stored() == []


def test_a_device_that_is_down_says_how_to_start_it(board):
    with pytest.raises(RunError, match="fewfed device up"):
        feed(board.folder, os.devnull, "utf-8", print)


def test_a_row_on_standard_input_is_not_kept_waiting_for_the_next(served):
    command = [FEWFED, "device", "feed", served.folder.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as feeder:
        print("x,y,label\n7,1,a", file=feeder.stdin, flush=True)
        while not served.stored():
            assert feeder.poll() is None
            time.sleep(0.05)
        _, error = feeder.communicate("8,[1 2],a\n")
    assert (feeder.returncode, served.stored()) == (2, [7])
    assert "row 3, column 'y'" in error and "Rows taken before it: 1" in error
