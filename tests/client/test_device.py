from contextlib import closing

import numpy as np
import pytest
from helpers import classifier_of

from fewfed import InputError
from fewfed.client.device import Device
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.client.storage.store import Store
from fewfed.common.data.examples import Example
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import build_recipe

EXAMPLES = [Example(("apple fig",), "fruit"), Example(("cat owl",), "animal")]
EXAMPLES += [
    Example((f"{first} {second}",)) for first in ["red", "hen", "pear"] for second in ["dog", "lime"]
]
TRAINING = {"epochs": 1, "hold_out": False, "examples": "all", "gold_weight": 1, "progress": 0}


@pytest.fixture
def ask(tiny_model, tmp_path):
    classifier = classifier_of(tiny_model)
    table = {"task": classifier.task.model_dump(), "data": {"train": "-"}, "tune": {"layers": 2}}
    setup = ClientConfig.of(
        build_recipe(table, ["method=fedfsl-bias"]), classifier.source.fingerprint
    ).model_dump()
    with closing(Store(tmp_path)) as store:
        store.add(["text"], EXAMPLES)
    settings = DeviceSettings(
        name="a",
        folder=tmp_path,
        model=classifier.source,
        board="pi4",
        threads=1,
        cache_folder=None,
        cache_limit_bytes=10**8,
        progress_file=tmp_path / "progress",
    )
    device = Device(settings, ModelCache(), None)

    def ask(verb, wanted=True, fingerprint=setup["fingerprint"], **fields):
        known = {
            "verb": verb,
            "setup": setup | {"fingerprint": fingerprint},
            "turn": 0,
            "snapshot": None,
            "keep": [],
        }
        request = Payload(known | TRAINING | fields, {"weights": classifier.weights()})
        return Payload.from_bytes(device.answer(request.to_bytes(), lambda: wanted))

    return ask


def test_a_repeated_request_gives_the_same_reply_and_another_turn_does_not(ask):
    first, again, other = (ask("train", turn=turn).arrays["delta"] for turn in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_pseudo_labels_count_only_once_their_snapshot_is_named(ask, tmp_path):
    snapshot = ask("label", percent=70).fields["snapshot"]
    assert ask("train", snapshot=snapshot, keep=[snapshot]).arrays["count"] == 6
    assert ask("train").arrays["count"] == 2
    assert list((tmp_path / "snapshots").iterdir()) == []


def test_new_pseudo_labels_replace_the_old(ask):
    snapshot = ask("label", percent=100).fields["snapshot"]
    snapshot = ask("label", percent=20, snapshot=snapshot, keep=[snapshot]).fields["snapshot"]
    assert ask("train", snapshot=snapshot, keep=[snapshot]).arrays["count"] == 3


def test_the_model_is_loaded_once_and_that_is_metered(ask):
    first, second = (ask("train").fields["phases"] for _ in range(2))
    assert set(first) == {"load", "first_pass", "train"}
    assert set(second) == {"train"}
    assert first["train"]["flops"] == second["train"]["flops"] > 0


def test_failures_become_replies(ask):
    assert "differs from the server's" in ask("train", fingerprint="other").fields["error"]
    assert "deadline" in ask("label", percent=20, wanted=False).fields["error"]
    assert "ValueError" in ask("train", snapshot="../examples.db").fields["error"]


@pytest.mark.parametrize("kind", [InputError, OSError, KeyError])
def test_an_error_that_was_not_written_for_the_server_stays_in_the_log(ask, monkeypatch, caplog, kind):
    def load(*_, **__):
        raise kind("/home/owner/a secret")

    monkeypatch.setattr(ModelCache, "get", load)
    assert ask("train").fields["error"] == f"{kind.__name__}; see the device's log"
    assert "/home/owner/a secret" in caplog.text


def test_a_device_that_ran_out_of_time_sums_the_same_rows_again(ask, monkeypatch):
    monkeypatch.setattr("fewfed.common.models.encoder.Encoder.block", 2)
    with monkeypatch.context() as late:
        late.setattr("fewfed.client.meters.clock.Clock.spent", lambda _: 1)
        first = ask("moments")
    snapshot = first.fields["snapshot"]
    assert first.arrays["count"] == ask("moments", snapshot=snapshot, keep=[snapshot]).arrays["count"] == 4
