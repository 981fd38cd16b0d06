import numpy as np
import pytest

from fewfed.common.protocol.fedavg import Update
from fewfed.common.protocol.fixed_point import FixedPoint, intact

LARGE = 70_000  # more than one chunk


def fixed(size, summands=3):
    return FixedPoint(Update, {"statistics": (size,)}, summands)


def test_a_sum_is_exact():
    words = sum(fixed(LARGE).encoded({"statistics": np.full(LARGE, each)}) for each in (1.5, -0.25, 2.0**-24))
    assert set(words[:LARGE].tolist()) == {20_971_521} and intact(words)
    assert set(fixed(LARGE).decoded(words)["statistics"]) == {1.25 + 2.0**-24}


@pytest.mark.parametrize(("value", "summands"), [(2.0**29, 3), (-(2.0**29), 3), (np.nan, 3), (2.0**28, 2048)])
def test_what_could_overflow_is_refused_and_never_clipped(value, summands):
    with pytest.raises(ValueError, match="range"):
        fixed(LARGE, summands).encoded({"statistics": np.full(LARGE, value)})


def test_the_largest_numbers_of_the_most_devices_do_not_overflow():
    words = fixed(LARGE, 1024).encoded({"statistics": np.full(LARGE, 2.0**29 - 1)}) * np.uint64(1024)
    assert fixed(LARGE).decoded(words)["statistics"][0] == 1024 * (2**29 - 1)


def test_a_small_array_keeps_squared_prices_and_tiny_errors():
    values = np.array([3.7e20, -1e-9, 0.1, 0])
    words = fixed(4).encoded({"statistics": values}) + fixed(4).encoded({"statistics": 2 * values})
    assert fixed(4).decoded(words)["statistics"] == pytest.approx(3 * values, rel=1e-15, abs=1e-16)


def test_the_check_words_show_any_one_word_that_was_spoilt():
    words = fixed(4).encoded({"statistics": np.arange(4.0)})
    assert not any(intact(words + spoiling) for spoiling in np.eye(len(words), dtype=np.uint64))
