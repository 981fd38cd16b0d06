from contextlib import closing

from helpers import classifier_of

from fewfed.client.device import Device
from fewfed.client.meters.clock import Clock
from fewfed.client.model_cache import ModelCache
from fewfed.client.settings import DeviceSettings
from fewfed.client.storage.store import Store
from fewfed.common.data.examples import Example
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.protocol.payload import Payload
from fewfed.common.recipe.reading import build_recipe


def test_a_device_that_ran_out_of_time_sums_the_same_rows_again(tiny_model, tmp_path, monkeypatch):
    classifier = classifier_of(tiny_model)
    recipe = build_recipe(
        {"task": classifier.task.model_dump(), "tune": {"layers": 2}}, ["method=fedfsl-bias"]
    )
    setup = ClientConfig.of(recipe, classifier.source.fingerprint).model_dump()
    with closing(Store(tmp_path)) as store:
        store.add(["text"], [Example(("cat " * at + "fig",)) for at in range(3 * classifier.block)])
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
    device, snapshot, counts = Device(settings, ModelCache(), None), None, []
    for spent in (1, 0):
        monkeypatch.setattr(Clock, "spent", lambda _, spent=spent: spent)
        fields = {
            "verb": "moments",
            "setup": setup,
            "turn": 0,
            "snapshot": snapshot,
            "keep": [snapshot or ""],
        }
        request = Payload(fields, {"weights": classifier.weights()})
        reply = Payload.from_bytes(device.answer(request.to_bytes()))
        snapshot = reply.fields.get("snapshot")
        counts.append(reply.arrays["count"])
    assert counts == [classifier.block] * 2
