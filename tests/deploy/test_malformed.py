"""One device spoils its replies, in each way in turn and at most once a round. Every run must finish."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
import pytest
from helpers import lines_of, write_number_project, write_picture_project

import fewfed
from fewfed.client.device import Device
from fewfed.common.protocol.payload import Payload

EVERY_REPLY = ("phases", "gold", "pool", "snapshot")  # fields that one verb can stand for the others in
MAY_BE_ABSENT = ("gradient", "signature")


def spoilings(verb, reply) -> Iterator[tuple[tuple, Payload, bool]]:
    """Each one's name, the reply so spoilt, and whether no server could take it for a sound one."""
    fields, arrays = reply.fields, reply.arrays
    if verb == "describe":
        yield (verb,), Payload(fields | {"name": 7}), False
        return
    kind = verb, "soft" in arrays  # `sums` has two kinds of reply
    yield (*kind, "add"), Payload(fields, arrays | {"z" if verb == "sums" else "extra": np.ones(7)}), True
    for key, array in arrays.items():
        others = {name: each for name, each in arrays.items() if name != key}
        yield (*kind, "drop", key), Payload(fields, others), key not in MAY_BE_ABSENT
        yield (*kind, "reshape", key), Payload(fields, others | {key: array[1:]}), True
    if arrays:
        yield ("retype", len(arrays)), Payload(fields, others | {key: array.astype(np.int8)}), True
    for key in fields:
        where, others = (
            "" if key in EVERY_REPLY else verb,
            {name: fields[name] for name in fields if name != key},
        )
        yield (where, "omit", key), Payload(others, arrays), False
        yield ("mistype", key), Payload(others | {key: [0]}, arrays), key != "phases"


NUMBERS = ["split.labels=60", "update.gold_epochs=1"]
CASES = {  # settings, the number of devices, and the verbs that they are there for
    "auto": (["method=auto", "rounds=1"], 2, "describe scale sums teach train score"),
    "alone": (["method=moments"], 1, "describe scale sums"),
    "among five": (["method=moments"], 5, "sums"),
    "fes": (["method=fes", "rounds=8", "round.gold_rounds=1", "stop.patience=0"], 2, "centre sketch label"),
    "fedmatch": (["method=fedmatch", "rounds=8", "round.gold_rounds=1"], 2, "train"),
    "ode": (["method=ode", "rounds=12", "keep.gradient=exact"], 2, "listen foresee rehearse"),
    "personal": (["method=fedavg", "rounds=1", "personal.on_devices=true", "personal.epochs=1"], 2, "adapt"),
    "life": (["method=life", "rounds=6", "levels.depths=[2, 1]", "levels.ratios=[1, 1]"], 2, "lead"),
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
    answer, tried, victims, spoilt = Device.answer, {}, [], {}

    def spoiling(self, asked, *rest):
        reply, verb = answer(self, asked, *rest), Payload.from_bytes(asked).fields["verb"]
        line = len(lines_of(out)) if (out / "rounds.jsonl").exists() else 0
        if verb in verbs.split() and line not in spoilt:
            victims.append(self.settings.name)
            ways = spoilings(verb, Payload.from_bytes(reply))
            for name, payload, certain in islice(ways, None if devices == 2 else 2):
                if name not in tried and self.settings.name == victims[0]:
                    tried[name], spoilt[line] = verb, (name, certain)
                    return payload.to_bytes()
        return reply

    monkeypatch.setattr(Device, "answer", spoiling)
    for number in count():
        out, spoilt = tmp_path / f"run-{number}", {}
        fewfed.run(recipe, out, engine="inline", overrides=settings, quiet=True)
        lines = lines_of(out)
        for line, (name, certain) in spoilt.items():
            excluded = [each["name"] for each in lines[line]["devices"] if each["excluded"]]
            assert excluded == victims[:1] or not (certain or excluded), name
        if not spoilt:
            break
    assert set(tried.values()) == set(verbs.split())


@pytest.mark.parametrize("write", [write_number_project, write_picture_project])
def test_a_device_with_nothing_to_learn_from_is_not_taken_for_malformed(tmp_path, monkeypatch, write):
    monkeypatch.setattr("fewfed.client.handlers.fedavg._pseudo_labelled", lambda _: [])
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
