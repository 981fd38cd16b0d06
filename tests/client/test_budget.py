"""A device's ledger of privacy, and the noise that it pays for."""

import secrets
import subprocess
import sys

import numpy as np
import pytest

from fewfed.client.budget import Budget
from fewfed.common.errors import DamagedError, RefusalError
from fewfed.common.protocol.config import Spending
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.private import SENSITIVITY, NoisySums, SumPrivately
from fewfed.common.stats.accounting import epsilon_of

RUN, NEXT = Spending(run="a", rho=0.5), Spending(run="b", rho=0.5)
OWNER = Consent(epsilon=7.0)  # between one such run and two


def released(folder, rho=0.5, pod=1, size=20):
    exact = NoisySums(sums=np.full((1, size), 1000.0))
    return Budget(folder, OWNER).noised(SumPrivately(rho=rho), exact, RUN, pod)


@pytest.mark.parametrize(("pod", "sharing"), [(1, 1), (3, 2), (10, 9)])
def test_the_noise_of_all_but_one_of_a_pod_pays_for_the_charge(tmp_path, monkeypatch, pod, sharing):
    monkeypatch.setattr(secrets, "token_bytes", np.random.default_rng(0).bytes)
    reply = released(tmp_path, pod=pod, size=20_000)
    assert reply.sums.var() == pytest.approx(reply.variance, rel=0.04)
    rho = SENSITIVITY**2 / (2 * sharing * reply.variance)
    assert 5.1 < epsilon_of(rho, 1e-6) < Budget(tmp_path, OWNER).spent <= epsilon_of(0.5, 1e-6)


def test_no_two_releases_draw_the_same_noise(tmp_path):
    assert (released(tmp_path / "a").sums != released(tmp_path / "b").sums).any()


def test_a_run_that_asks_too_often_gets_only_noise(tmp_path):
    means = [released(tmp_path, rho=0.2).sums.mean() for _ in range(3)]
    assert means == pytest.approx([1000, 1000, 0], abs=50)
    assert Budget(tmp_path, OWNER).spent == pytest.approx(epsilon_of(0.4, 1e-6), rel=1e-3)


def test_a_spent_budget_is_refused_also_after_a_kill(tmp_path):
    (budget := Budget(tmp_path, OWNER)).admit(NEXT)
    script = (
        "import os, pathlib; from fewfed.client.budget import *;"
        "Budget(pathlib.Path(os.sys.argv[1]), Consent()).noised("
        "SumPrivately(rho=0.5), NoisySums(sums=np.ones((1, 2))), Spending(run='a', rho=0.5), 3);"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -9
    with pytest.raises(RefusalError, match=r"room for privacy\.epsilon = 4\.17"):
        budget.admit(NEXT)
    budget.admit(RUN)  # which may be resumed


def test_a_damaged_ledger_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "privacy.db").write_bytes(b"damaged" * 1000)
    with pytest.raises(DamagedError, match=r"privacy\.db"):
        Budget(tmp_path, OWNER).admit(RUN)


def test_a_budget_is_lifted_only_by_a_line_that_says_so():
    assert Consent().lifted_unsaid(OWNER) == ["epsilon = inf"]
    lifted = Consent(epsilon=np.inf)
    assert lifted.epsilon is None and not lifted.lifted_unsaid(OWNER)
