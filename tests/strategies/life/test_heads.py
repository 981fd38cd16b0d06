import numpy as np
import pytest

from fewfed.client.update.context import Labelled, TrainContext, unskewed
from fewfed.common.protocol.auto import SPLITS, ClassSums, MomentSums
from fewfed.common.protocol.life import Gains
from fewfed.common.stats.moments import covariance_of, pack, unpack
from fewfed.strategies.auto.fit import Fit
from fewfed.strategies.life.guard import gain_of
from fewfed.strategies.life.heads import spanning, stand_ins, with_arrivals

EVEN = np.array([0.5, 0.5])


def gains(*by_class):
    squares = sum(np.dot(each, each) for each in by_class)
    return Gains(
        counts=np.array([*map(len, by_class)]), sums=np.array([*map(sum, by_class)]), squares=squares
    )


def test_a_gain_on_the_common_class_does_not_hide_a_loss_on_the_rare_one():
    assert gain_of(gains([0.2] * 90, [-0.6] * 10), EVEN)[0] == pytest.approx(-0.2)
    gain, error = gain_of(gains([0.5] * 500, []), EVEN)
    assert gain < error
    gain, error = gain_of(gains([0.2, 0] * 50, [0.2, 0] * 5), EVEN)
    assert gain == pytest.approx(0.1) and gain > 4 * error


@pytest.mark.parametrize(
    ("gold", "expected"),
    [
        ([[10, 12], [20, 24], [30, 36]], {}),
        ([[40, 0], [140, 130], [500, 500]], {12: 8}),
        ([[40, 0], [260, 20], [500, 500]], {12: 4, 8: 4}),
        ([[150, 150], [2000, 2000], [9000, 9000]], {}),
        ([[10, 0], [20, 0], [30, 0]], {}),
        ([[900, 900, 0], [1800, 1800, 1], [2700, 2700, 9]], {}),
    ],
)
def test_which_levels_have_too_few_labels(gold, expected):
    assert stand_ins(dict(zip([12, 8, 4], map(np.array, gold), strict=True))) == expected


def test_with_a_prompt_only_a_taught_level_with_no_label_of_a_class_has_too_few():
    for middle, expected in [([1, 1], {}), ([9, 0], {8: 4})]:
        assert (
            stand_ins({12: np.zeros(2), 8: np.array(middle), 4: np.array([30, 30])}, prompted=True)
            == expected
        )


def test_the_basis_reaches_a_direction_that_only_arrivals_show():
    stored = np.array([[1.0, 5], [-1, 5]])
    total = MomentSums(count=2, sum=stored.sum(axis=0), scatter=pack(stored.T @ stored))
    arrivals = np.array([[0, 700, 100], [0, 300, 100.0]])
    assert np.allclose(covariance_of(spanning(total, arrivals)), np.diag([1, 4]))


def test_arrivals_count_as_if_they_had_been_stored():
    """They have other class means, and the same spread about them."""
    random, labels = np.random.default_rng(0), np.eye(2)[np.arange(10) % 2]
    stored = random.standard_normal((10, 4))
    arrived = stored + labels @ random.standard_normal((2, 4))
    basis = Fit(centre=random.standard_normal(4), projection=random.standard_normal((4, 3)))

    def sums(x, labels):
        f = (x - basis.centre) @ basis.projection
        soft = np.tile(labels.T @ np.c_[f, np.ones(len(f))], (1, SPLITS, 1, 1))
        return ClassSums(count=len(f), scatter=pack(f.T @ f), soft=soft)

    joined = with_arrivals(sums(stored, labels), labels.T @ np.c_[arrived, np.ones(10)], basis)
    whole = sums(np.r_[stored, arrived], np.r_[labels, labels])
    shifts = (arrived - stored)[:2] @ basis.projection  # which the scatter within classes leaves out
    assert joined.count == 20 and np.allclose(joined.soft, whole.soft)
    assert np.allclose(unpack(joined.scatter) + 2.5 * shifts.T @ shifts, unpack(whole.scatter))


@pytest.mark.parametrize(
    ("counts", "odds", "rate"), [([5, 5], 1, 1), ([9, 1], 19 / 3, 0.6), ([10, 0], 21, 0)]
)
def test_a_device_need_not_learn_its_own_class_shares(counts, odds, rate):
    examples = [Labelled(None, 0, label, taught=np.zeros(2)) for label in np.repeat([0, 1], counts)]
    training = unskewed(TrainContext(None, examples, None, None), EVEN)
    bias = training.received["head_bias"]
    assert (np.exp(bias[0] - bias[1]), training.rate_factor) == pytest.approx((odds, rate))
    assert np.array_equal(training.examples[0].taught, bias)
