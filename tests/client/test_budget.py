"""A device's ledger of privacy, and the noise that it pays for."""

import secrets
import subprocess
import sys

import numpy as np
import pytest

from fewfed.client.budget import Budget
from fewfed.client.storage.local_data import erase
from fewfed.common.errors import DamagedError, RefusalError
from fewfed.common.protocol.config import Spending
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.private import SENSITIVITY, NoisySums, SumPrivately
from fewfed.common.stats.accounting import epsilon_of
from fewfed.deploy.device.folder import DeviceFolder
from fewfed.deploy.doctor.device import device_damage

RUN, NEXT = Spending(run="a", rho=0.5), Spending(run="b", rho=0.5)
OWNER = Consent(epsilon=7.0)  # between one such run and two


def released(folder, rho=0.5, pod="", size=20, turn=0, value=1000.0):
    exact = NoisySums(sums=np.full((1, size), value))
    return Budget(folder, OWNER).noised(SumPrivately(rho=rho), exact, RUN, turn, pod)


@pytest.mark.parametrize(("pod", "sharing"), [("", 1), ("abc", 2), ("abcdefghij", 9)])
def test_the_noise_of_all_but_one_of_a_pod_pays_for_the_charge(tmp_path, monkeypatch, pod, sharing):
    monkeypatch.setattr(secrets, "token_bytes", np.random.default_rng(0).bytes)
    reply = released(tmp_path, pod=pod, size=20_000)
    assert reply.sums.var() == pytest.approx(reply.variance, rel=0.04)
    rho = SENSITIVITY**2 / (2 * sharing * reply.variance)
    assert 5.1 < epsilon_of(rho, 1e-6) < Budget(tmp_path, OWNER).spent <= epsilon_of(0.5, 1e-6)


def test_no_two_releases_draw_the_same_noise(tmp_path):
    assert (released(tmp_path / "a").sums != released(tmp_path / "b").sums).any()


def test_a_run_that_asks_too_often_gets_only_noise(tmp_path):
    replies = [released(tmp_path, rho=0.2, turn=turn) for turn in range(3)]
    assert [each.sums.mean() for each in replies] == pytest.approx([1000, 1000, 0], abs=50)
    assert [each.envelope.work_done for each in replies] == [None, None, 0]
    assert [each.envelope.rho for each in replies] == pytest.approx([0.2, 0.4, 0.4], rel=1e-3)
    assert Budget(tmp_path, OWNER).spent == pytest.approx(epsilon_of(0.4, 1e-6), rel=1e-3)


def test_a_repeated_request_gets_the_same_noisy_sums_for_nothing_even_if_the_rows_have_changed(tmp_path):
    first, again = (released(tmp_path, 0.1, "abc", value=value) for value in (1000.0, 0.0))
    assert (first.sums == again.sums).all() and first.envelope == again.envelope


@pytest.mark.parametrize("other", [{"pod": "abd"}, {"rho": 0.11}, {"turn": 1}])
def test_noise_is_never_used_for_another_pod_or_request(tmp_path, other):
    first, second = (released(tmp_path, **{"rho": 0.1, "pod": "abc"} | each) for each in ({}, other))
    assert (first.sums != second.sums).any() and second.envelope.rho > 0.19


def test_erasing_refunds_nothing_and_no_request_is_then_noised_a_second_time(tmp_path):
    spent = released(tmp_path, 0.1).envelope.rho
    erase(tmp_path)
    assert not any((tmp_path / "released").iterdir())
    with pytest.raises(RefusalError, match="erased"):
        released(tmp_path, 0.1)
    assert Budget(tmp_path, OWNER).spent == epsilon_of(spent, 1e-6)


def test_a_spent_budget_is_refused_also_after_a_kill(tmp_path):
    (budget := Budget(tmp_path, OWNER)).admit(NEXT)
    script = (
        "import os, pathlib; from fewfed.client.budget import *;"
        "Budget(pathlib.Path(os.sys.argv[1]), Consent()).noised("
        "SumPrivately(rho=0.5), NoisySums(sums=np.ones((1, 2))), Spending(run='a', rho=0.5), 0, 'abc');"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    with pytest.raises(RefusalError, match=r"room for privacy\.epsilon = 4\.17"):
        budget.admit(NEXT)
    budget.admit(RUN)  # which may be resumed


@pytest.mark.parametrize("content", [b"damaged" * 1000, b"", None])
def test_a_damaged_cut_or_lost_ledger_is_not_taken_for_a_new_one(tmp_path, content):
    released(tmp_path)
    (ledger := tmp_path / "privacy.db").unlink()
    if content is not None:
        ledger.write_bytes(content)
    assert any("privacy.db" in each for each in device_damage(DeviceFolder(tmp_path)))
    with pytest.raises(DamagedError, match=r"privacy\.db"):
        Budget(tmp_path, OWNER).admit(RUN)


def test_a_budget_is_lifted_only_by_a_line_that_says_so():
    assert Consent().lifted_unsaid(OWNER) == ["epsilon = inf"]
    lifted = Consent(epsilon=np.inf)
    assert lifted.epsilon is None and not lifted.lifted_unsaid(OWNER)
