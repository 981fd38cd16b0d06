import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewfed.common.stats.posterior import posterior_delta

RECEIVED, SAMPLES = np.array([3.0, 0]), np.array([[1.0, 0], [0, 2], [2, 1]])
SHAPES = st.integers(2, 12), st.integers(1, 30), st.floats(0, 10), st.integers(0, 99)


def drawn(count, width, seed):
    random = np.random.default_rng(seed)
    received, samples = random.standard_normal(width), random.standard_normal((count, width))
    return received, samples, np.atleast_2d(np.cov(samples.T))


def test_known_deltas():
    assert posterior_delta(RECEIVED, SAMPLES, 1) == pytest.approx([1.875, -0.375])
    assert posterior_delta(RECEIVED, SAMPLES[::-1], 1) == pytest.approx([1.875, -0.375])
    for relative in (False, True):
        assert posterior_delta(RECEIVED, SAMPLES, 0, relative=relative) == pytest.approx([2, -1])
        assert posterior_delta(RECEIVED, SAMPLES[:1], 5, relative=relative) == pytest.approx([2, 0])
    assert posterior_delta(RECEIVED, SAMPLES[[0, 0]], 5, relative=True) == pytest.approx([2, 0])


@given(*SHAPES)
def test_the_recursion_matches_a_dense_solve(count, width, rho, seed):
    received, samples, covariance = drawn(count, width, seed)
    share = 1 / (1 + (count - 1) * rho)
    dense = np.linalg.solve(share * np.eye(width) + (1 - share) * covariance, received - samples.mean(0))
    assert posterior_delta(received, samples, rho) == pytest.approx(dense, rel=1e-7, abs=1e-9)


@given(*SHAPES, st.sampled_from([1e-5, 1, 1e3]))
def test_relative_shrinkage_does_not_depend_on_the_scale(count, width, shrinkage, seed, scale):
    received, samples, covariance = drawn(count, width, seed)
    sigma = np.eye(width) + shrinkage * covariance / (covariance.trace() / (count - 1))
    delta = posterior_delta(scale * received, scale * samples, shrinkage, relative=True)
    assert delta / scale == pytest.approx(np.linalg.solve(sigma, received - samples.mean(0)), abs=1e-8)
