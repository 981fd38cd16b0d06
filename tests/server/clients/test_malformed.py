"""A device spoils its replies. Each spoiling is noticed, and the run finishes without that device's."""

import numpy as np
import pytest
from helpers import lines_of, write_number_project, write_picture_project

import fewfed
from fewfed.client.device import Device
from fewfed.common.protocol.checks import own_fault
from fewfed.common.protocol.payload import Payload

pytestmark = pytest.mark.slow


def spoilings(reply):
    """Each is such that no server could take it for a sound reply."""
    fields, arrays = reply.fields, reply.arrays
    yield Payload(fields, arrays | {"extra": np.ones(7)})
    for key, array in arrays.items():
        others = {name: each for name, each in arrays.items() if name != key}
        yield Payload(fields, others)
        for spoilt in (array.ravel()[1:], array.astype(np.int8), array * np.nan):
            yield Payload(fields, others | {key: np.asarray(spoilt)})
    for key in fields:
        yield Payload(fields | {key: [0]}, arrays)
    for key in ("gold", "pool", "zeros"):
        yield Payload({name: each for name, each in fields.items() if name != key}, arrays)


NUMBERS = ["split.labels=60", "update.gold_epochs=1"]
CASES = {  # settings, the number of devices, and the requests that they are there for
    "auto": (["method=auto", "rounds=1"], 2, "scale moments sums teach train score"),
    "alone": (["method=moments"], 1, "scale moments sums"),
    "fes": (["method=fes", "rounds=1", "round.gold_rounds=1", "stop.patience=0"], 2, "centre sketch label"),
    "fedmatch": (["method=fedmatch", "rounds=1", "round.gold_rounds=1"], 2, "train_with_peers"),
    "ode": (
        ["method=ode", "rounds=2", "keep={rule='valuable', gradient='exact'}"],
        2,
        "listen foresee rehearse",
    ),
    "personal": (["method=fedavg", "rounds=1", "personal.on_devices=true", "personal.epochs=1"], 2, "adapt"),
    "life": (
        ["method=life", "rounds=1", "levels.depths=[2, 1]", "split={devices=4, labels=90}"],
        4,
        "level_moments level_sums lead compare",
    ),
}


@pytest.mark.parametrize(("settings", "devices", "verbs"), CASES.values(), ids=CASES)
def test_a_malformed_reply_ends_no_run_and_its_device_is_named(
    request, tmp_path, monkeypatch, settings, devices, verbs
):
    if {"method=fes", "method=fedmatch", "method=life"} & set(settings):  # these need text
        recipe = request.getfixturevalue("recipe")
    else:
        recipe, settings = write_number_project(tmp_path), [*NUMBERS, *settings]
        recipe.write_text(recipe.read_text().replace('split.by = "user"', f"split.devices = {devices}"))
    answer, spoilt, checked = Device.answer, {}, set()

    def spoiling(self, asked, *rest):
        """The first reply of each kind."""
        reply, verb = answer(self, asked, *rest), Payload.from_bytes(asked).fields["verb"]
        if verb in spoilt or verb not in ["describe", *verbs.split()]:
            return reply
        spoilt[verb], sound = self.settings.name, Payload.from_bytes(reply)
        return Payload(sound.fields | {"name": 7}, sound.arrays).to_bytes()

    def checking(asked, model, layout, reply, fixed):
        """Every other way to spoil a reply is tried without a run of its own."""
        if not (found := own_fault(asked, model, layout, reply, fixed)):
            checked.add(asked.verb)
            assert all(own_fault(asked, model, layout, each, fixed) for each in spoilings(reply))
        return found

    monkeypatch.setattr(Device, "answer", spoiling)
    monkeypatch.setattr("fewfed.server.clients.aggregator.own_fault", checking)
    fewfed.run(recipe, tmp_path / "run", engine="inline", overrides=settings, quiet=True)
    excluded = {
        each["name"] for line in lines_of(tmp_path / "run") for each in line["devices"] if each["excluded"]
    }
    assert excluded == {spoilt[verb] for verb in verbs.split()} and checked


@pytest.mark.parametrize("write", [write_number_project, write_picture_project])
def test_a_device_with_nothing_to_learn_from_is_not_taken_for_malformed(tmp_path, monkeypatch, write):
    monkeypatch.setattr("fewfed.client.handlers.fedavg._pseudo_labelled", lambda *_: [])
    settings = [
        "method=fl2",
        "rounds=1",
        "round.gold_rounds=1",
        "split.labels=30",
        "update.view=none",
        "update.loss=plain",
    ]
    fewfed.run(write(tmp_path), tmp_path / "run", engine="inline", overrides=settings, quiet=True)
    assert all(each["contributed"] for each in lines_of(tmp_path / "run")[-1]["devices"])
