"""The features of `kernel` and `summary`, for rows of any shape."""

import numpy as np
import pytest

from fewfed.common.portable.number_features import measures
from fewfed.common.portable.values import Channels


def summary_of(series):
    _, count, length = series.shape
    channels = Channels([f"c{at}" for at in range(count)], {}, length, "standard")
    return measures("summary", channels, series.astype(np.float32))


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [24, 25, 5000])
def test_every_statistic_of_a_series_with_gaps_is_known(length):
    series = noise(3, 2, length)
    series[0, 0, :2] = series[1, 1, 4] = series[2, 0, -2:] = np.nan
    assert np.isfinite(summary_of(series)).all()


def test_the_shortest_series_has_every_statistic():
    assert np.isfinite(summary_of(noise(3, 2, 8))).all()


def test_a_few_gaps_change_little():
    whole = np.sin(np.arange(200) / 5) + noise(1, 1, 200) / 100 + 1000
    gappy = np.where(np.arange(200) % 23 == 7, np.nan, whole)
    assert summary_of(gappy) == pytest.approx(summary_of(whole), abs=0.1)


@pytest.mark.filterwarnings("error")
def test_a_flat_series_has_a_level_but_no_shape_and_an_empty_one_has_neither():
    flat, empty = summary_of(np.array([[[0.1] * 30], [[np.nan] * 30]])).T
    assert set(flat[~np.isnan(flat)].astype(np.float32)) == {np.float32(0.1), 0}
    assert np.isnan(empty).all()


def test_the_pairs_of_many_channels_are_bounded():
    one = len(summary_of(noise(1, 1, 16)))
    assert [len(summary_of(noise(1, count, 16))) - count * one for count in (6, 40, 300)] == [15, 128, 128]


def test_a_rows_statistics_do_not_depend_on_its_neighbours():
    series = noise(5, 3, 100)
    assert np.array_equal(summary_of(series)[:, 3], summary_of(series[3:4])[:, 0])
