"""The accountant, the sampler and the sensitivity, against known values."""

import secrets

import numpy as np
import pytest

from fewfed.client.handlers.private import sums_of
from fewfed.common.protocol.private import SENSITIVITY, SumPrivately
from fewfed.common.stats.accounting import epsilon_of, rho_of
from fewfed.common.stats.noise import MOST_DEVIATION, discrete_gaussian


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(secrets, "token_bytes", np.random.default_rng(0).bytes)


@pytest.mark.parametrize(("rho", "epsilon"), [(0.5, 5.222), (1, 7.766)])
def test_the_accountant_agrees_with_dp_accounting(rho, epsilon):
    assert epsilon_of(rho, 1e-6) == pytest.approx(epsilon, abs=5e-4)
    assert rho_of(epsilon_of(rho, 1e-6), 1e-6) == pytest.approx(rho)


@pytest.mark.parametrize("deviation", [1, 3, 10])
def test_frequencies_are_the_exact_distributions(seeded, deviation):
    values, count = np.arange(-10 * deviation, 10 * deviation + 1), 100_000
    chances = np.exp(-(values**2) / (2 * deviation**2))
    expected = count * chances / chances.sum()
    seen = np.bincount(discrete_gaussian(deviation, count) - values[0], minlength=len(values))
    assert (abs(seen - expected) < 4 * np.sqrt(expected) + 1).all()


def test_the_widest_noise_does_not_overflow(seeded):
    drawn = discrete_gaussian(MOST_DEVIATION, 50_000)
    assert (drawn / MOST_DEVIATION).std() == pytest.approx(1, abs=0.02)
    assert (drawn % 2).mean() == pytest.approx(0.5, abs=0.02)
    with pytest.raises(ValueError, match="deviation"):
        discrete_gaussian(MOST_DEVIATION + 1, 1)


def test_random_search_approaches_the_sensitivity_and_never_exceeds_it():
    random, distances = np.random.default_rng(0), []

    def wild(*shape):
        return random.normal(size=shape) * random.choice([0, 1e-200, 1e-9, 1, 1, 50, 1e200, np.inf, np.nan])

    for trial in range(3000):
        request = SumPrivately(rho=1, **{"axis": wild(3), "teacher": wild(4, 2)} if trial % 4 else {})
        first, second = (sums_of(request, wild(1, 3), random.integers(-1, 2, size=1)) for _ in range(2))
        distances.append(np.linalg.norm(first - second))
    assert 0.99 * SENSITIVITY < np.max(distances) < SENSITIVITY + 1e-9
