import numpy as np
import pytest

from fewfed.common.portable.familiar import squared_distances, unfamiliar, whitened
from fewfed.common.stats.familiar import distance_histogram, left_out_distances, raw_class_sums
from fewfed.common.stats.moments import Block, feature_moments
from fewfed.strategies.auto.familiar import _limit, described

WIDTH = 200


def rows_of(count, random):
    """Three classes of four, with a falling spectrum, as an encoder's features have."""
    classes = np.array([0, 1, 3])[np.arange(count) % 3]
    return random.normal(size=(count, WIDTH)) * np.geomspace(1, 0.05, WIDTH) @ MIXING + classes[
        :, None
    ] / 9, classes


MIXING = np.linalg.qr(np.random.default_rng(9).normal(size=(WIDTH, WIDTH)))[0]


def fitted(x, classes):
    blocks = [Block(x, None, classes, np.zeros(len(x), int))]
    sums = raw_class_sums({}, blocks, 4, WIDTH)
    model = described(feature_moments(blocks, 4), sums)
    limit = _limit(distance_histogram(model, blocks, sums.counts).counts)
    return model | {"usual_limit": np.array([limit])}, sums.counts


def test_a_left_out_distance_is_near_that_of_refitting_without_the_row():
    x, classes = rows_of(60, np.random.default_rng(0))
    classes[0] = 2  # alone in its class
    model, counts = fitted(x, classes)
    for at, found in enumerate(left_out_distances(model, x[:4], classes[:4], counts)):
        without, _ = fitted(np.delete(x, at, 0), np.delete(classes, at))
        distances = squared_distances(whitened(without, x[at : at + 1]), without["usual_means"])
        assert found == pytest.approx(distances.min(), rel=0.08)


@pytest.mark.parametrize("count", [60, 200, 1000])
def test_few_new_rows_are_flagged_even_with_fewer_rows_than_features(count):
    random, shares = np.random.default_rng(0), []
    for _ in range(4):
        model, _ = fitted(*rows_of(count, random))
        shares.append(np.mean(unfamiliar(model, rows_of(500, random)[0])))
        assert all(unfamiliar(model, 0.5 * random.normal(size=(20, WIDTH))))
    assert 0.005 < np.mean(shares) < 0.07
