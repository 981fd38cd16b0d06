"""Masks on real processes: all that a server receives, what it can tell from that, and the model."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import FEWFED, read_rows, write_light_project
from rig import SERVER, network

import fewfed
from fewfed.client.device import Device
from fewfed.common.models.features import Features
from fewfed.common.models.saved import load_model
from fewfed.common.protocol.auto import MomentSums
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.fixed_point import FixedPoint
from fewfed.common.protocol.payload import Payload
from fewfed.common.stats.moments import unpack
from fewfed.deploy.simulation.tiny import write_project
from fewfed.server.driver import Driver

pytestmark = pytest.mark.system


def guessing(scatter, features, held):
    """How often a held text lies nearer than another to the span of the scatter. Chance is a half."""
    span = np.linalg.svd(unpack(scatter))[0][:, : held.sum()]
    distances = np.linalg.norm(features - features @ span @ span.T, axis=1) / np.linalg.norm(features, axis=1)
    return (distances[held, None] < distances[~held]).mean()


def test_a_guessed_text_is_found_in_a_clear_reply_and_not_in_a_masked_one(tmp_path, monkeypatch):
    recipe = write_project(tmp_path, split={"devices": 3, "labels": 24})
    (received := tmp_path / "received").mkdir()
    monkeypatch.setenv("RECEIVED", str(received))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("recording")))
    masked = fewfed.run(recipe, tmp_path / "masked", quiet=True)
    answer, clear_replies, verbs = Device.answer, [], []

    def noting(device, request, *rest):
        reply = answer(device, request, *rest)
        verbs.append(Payload.from_bytes(request).fields["verb"])
        if verbs[-1] == "moments":
            with device.local_data() as local_data:
                texts = local_data.store.texts(local_data.store.sample(120), ["text"])
                clear_replies.append((set(texts), Payload.from_bytes(reply).arrays))
        return reply

    monkeypatch.setattr(Device, "answer", noting)
    clear = fewfed.run(
        recipe, tmp_path / "clear", engine="inline", overrides=["privacy.masking=false"], quiet=True
    )
    assert (masked["model_sha256"], masked["masked"], clear["masked"]) == (clear["model_sha256"], True, False)

    replies = [Payload.from_bytes(path.read_bytes()) for path in sorted(received.iterdir())]
    replies = [reply for reply in replies if not Description.of(reply)]
    assert len(replies) == len(verbs) - verbs.count("describe")  # so masks added no exchange
    assert {name for each in replies for name in each.arrays} == {"words"}
    assert {name for each in replies for name in each.fields} <= {
        "gold",
        "pool",
        "snapshot",
        "phases",
        "sensor",
    }

    texts = [(text,) for text, _ in read_rows(tmp_path / "train.csv")]
    outputs = Features(load_model(tmp_path / "clear")[0], texts).outputs()
    features = np.vstack([block.features for block in outputs]).astype(float)
    layout = {name: np.shape(clear_replies[0][1].get(name)) for name in MomentSums.declared()}
    fixed, chances = FixedPoint(MomentSums, layout, 3), []
    assert len(replies[0].arrays["words"]) == fixed.words
    for own, arrays in clear_replies:
        held = np.array([text in own for text in texts])
        assert guessing(arrays["scatter"], features, held) > 0.99
        chances += [
            guessing(fixed.decoded(each.arrays["words"])["scatter"], features, held) for each in replies[:3]
        ]
    assert max(chances) < 0.8 and abs(np.mean(chances) - 0.5) < 0.1


@pytest.mark.parametrize("engine", ["local", "ray"])
def test_a_masked_run_that_is_resumed_on_any_engine_gives_the_unmasked_model(tmp_path, monkeypatch, engine):
    if engine == "ray" and not find_spec("ray"):
        pytest.skip("Ray is an extra")
    recipe, out, play = write_light_project(tmp_path, 3), tmp_path / "masked", Driver._play
    clear = fewfed.run(
        recipe, tmp_path / "clear", engine="inline", overrides=["privacy.masking=false"], quiet=True
    )
    monkeypatch.setattr(Driver, "_play", lambda *arguments: play(*arguments) and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fewfed.run(recipe, out, engine="inline", quiet=True)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with network([]) as hosts:
        command = [FEWFED, "run", recipe, "--out", out, "--engine", engine, "--resume", "--json"]
        masked = json.loads(subprocess.check_output([*hosts.get(SERVER, ()), *command]))
    assert (masked["model_sha256"], masked["masked"], clear["masked"]) == (clear["model_sha256"], True, False)
