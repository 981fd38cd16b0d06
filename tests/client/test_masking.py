"""No request makes a device reply in clear, join a pod against its owner's rules, or use a nonce twice."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT
from pods import MODEL, REQUEST, RUN, Member

from fewfed.common.errors import DamagedError, InputError
from fewfed.common.protocol.masks import Masking, Reveal
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.device.up import settings_for


@pytest.fixture
def others(tmp_path):
    return [Member(tmp_path / str(at)).key for at in range(4)]


def request(pod, neighbours=(), nonce="1" * 32, run=RUN, **changes):
    masking = Masking(run=run, nonce=nonce, pod=pod, neighbours=neighbours, summands=5)
    return masking.attached(REQUEST.but(**changes).payload(MODEL))


def test_a_reply_goes_in_clear_only_for_a_verb_that_its_owner_names(tmp_path):
    answers = [
        Member(tmp_path, allow_clear=verbs).answer(REQUEST.payload(MODEL))
        for verbs in ([], ["lead"], ["train"], ["all"])
    ]
    assert [bool(each.arrays) for each in answers] == [False, False, True, True]
    assert "'train' in allow_clear" in answers[0].error


def test_a_pod_against_the_rules_is_refused(tmp_path, others):
    own, (a, b, c, _) = Member(tmp_path).key, others
    for consent, asked, reason in [
        ({}, request([own, a], [b, c]), "min_pod = 3"),
        ({"allow_clear": ["all"]}, request([own]), "min_pod = 3"),
        ({"min_pod": 4}, request([own, a, b]), "min_pod = 4"),
        ({}, request([own, a, a]), "one key twice"),
        ({}, request([own, a, b], [b]), "one key twice"),
        ({}, request([a, b, c]), "its key is not"),
        ({"pod_mates": [a, b]}, request([own, a, c]), "pod_mates"),
    ]:
        assert reason in Member(tmp_path, **consent).answer(asked).error
    reply = Member(tmp_path, pod_mates=[a, b]).answer(request([own, a, b], [c]))
    assert list(reply.arrays) == ["words"] and "status" not in reply.fields
    assert "another pod" in Member(tmp_path).answer(request([own, a, c], nonce="2" * 32)).error
    assert not Member(tmp_path).answer(request([own, a, c], nonce="2" * 32, run="3" * 32)).error


def test_a_nonce_gives_the_stored_bytes_or_nothing(tmp_path, others):
    pod = [Member(tmp_path).key, *others[:2]]
    first = Member(tmp_path).answer(request(pod))
    changed = Member(tmp_path, delta=(9, 9))
    assert changed.answer(request(pod)).to_bytes() == first.to_bytes()
    for other in (request(pod, epochs=2), request(pod, others[2:]), request(pod, run="3" * 32)):
        assert "nonce" in changed.answer(other).error
    assert not changed.answer(request(pod, nonce="2" * 32)).error
    assert "nonce" in changed.answer(request(pod)).error


@pytest.mark.slow
def test_the_record_outlasts_a_kill_and_the_key_goes_with_it(tmp_path, others):
    pod = [Member(tmp_path).key, *others[:2]]
    (tmp_path / "request").write_bytes(request(pod).to_bytes())
    script = (
        "import os, pathlib, pods; folder = pathlib.Path(os.sys.argv[1]);"
        "pods.Member(folder).answer(pods.Payload.from_bytes((folder / 'request').read_bytes()));"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT / "tests").returncode == -9
    member = Member(tmp_path)
    assert "nonce" in member.answer(request(pod, epochs=2)).error
    (tmp_path / "masks.db").write_bytes(b"damaged" * 1000)
    with pytest.raises(DamagedError, match=r"masks\.db"):
        member.answer(request(pod, epochs=2))
    (tmp_path / "masks.db").unlink()
    assert "its key is not" in member.answer(request(pod, epochs=2)).error


def test_reveal_gives_no_inner_seed_whichever_keys_it_names(tmp_path, others, monkeypatch):
    used, member = {}, Member(tmp_path)
    monkeypatch.setattr(
        "fewfed.client.masking.add_mask", lambda _, seed, own, other: used.update({other: seed})
    )
    member.answer(request([member.key, *others[:2]], others[2:]))
    seeds = member.answer(Reveal(nonce="1" * 32, neighbours=others).payload()).arrays["seeds"]
    assert [bytes(seed) in used.values() for seed in seeds] == [False, False, True, True]
    assert member.answer(Reveal(nonce="2" * 32, neighbours=others).payload()).error


@pytest.mark.parametrize(("delta", "reason"), [((np.nan, 0), "not finite"), ((1e9, 0), "absurdly large")])
def test_a_device_checks_what_the_server_cannot(tmp_path, others, delta, reason):
    member = Member(tmp_path, delta)
    assert reason in member.answer(request([member.key, *others[:2]])).error


def test_the_flag_writes_consent_above_the_owners_tables_and_no_rule_is_lifted_unsaid(tmp_path_factory):
    path = (folder := DeviceFolder(tmp_path_factory.mktemp("d"))).path / "owner.toml"
    path.write_text("min_pod = 5\n[limits]\ncpu_share = 0.5\n")
    folder.allow_clear(), folder.allow_clear()
    folder.write_settings(settings := settings_for(folder, None, "a", "pi4"))
    assert (settings.consent.allow_clear, settings.consent.min_pod, settings.limits.cpu_share) == (
        ["all"],
        5,
        0.5,
    )
    for text, reason in [
        ("", "min_pod = 3"),
        ("min_pod = 2\n", "min_pod"),
        ('min_pod = 3\nallow_clear = ["lead"]\n', "already"),
    ]:
        path.write_text(text + "[limits]\ncpu_share = 0.5\n")
        with pytest.raises(InputError, match=reason):
            folder.allow_clear()
