import numpy as np
import pytest

from fewfed.common.stats.drift import Monitor
from fewfed.common.stats.serving import WIDTH, Reference, Sums

EVEN = [0.25] * 4
TRAINED = Reference(classes=list("abcd"), shares=EVEN, unfamiliar=0.05, whitened=WIDTH)
BARE = Reference(classes=list("abcd"))


def sums(random, rows=200, shares=EVEN, unfamiliar=0.05, shift=0, confidence=0.9):
    features = shift + random.standard_normal((rows, WIDTH))
    return Sums(
        count=rows,
        rows=rows,
        confidence=confidence * rows,
        unfamiliar=random.binomial(rows, unfamiliar),
        squares=(features**2).sum(),
        mix=random.multinomial(rows, shares).tolist(),
        features=features.sum(axis=0).tolist(),
    )


def alerts(days, reference=TRAINED):
    random, monitor, found = np.random.default_rng(0), Monitor(source="classified"), []
    for day, options in enumerate(days):
        monitor = monitor.after(day, sums(random, **options), reference)
        found.append(monitor.alert)
    return found


@pytest.mark.parametrize("reference", [TRAINED, BARE])
@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ("unfamiliar", {"unfamiliar": 0.18}, "unfamiliar to the model, against "),
        ("mix", {"shares": [0.5, 0.17, 0.17, 0.16]}, "predicted as 'a', against 2"),
        ("features", {"shift": 1}, "lie 1.0 standard deviations"),
        ("confidence", {"confidence": 0.7}, "is 70%, against 90%"),
    ],
)
def test_a_change_is_told_within_three_days_and_for_as_long_as_it_lasts(reference, change, options, words):
    found = alerts([{}] * 14 + [options] * 40 + [{}] * 4, reference)
    assert not any(found[:14]) and not found[-1]
    assert {(each.change, each.since) for each in found[16:54]} == {(change, found[16].since)}
    assert words in found[16].what


def test_a_model_that_is_wrong_from_its_first_day_is_told_by_its_reference():
    found = alerts([{"shift": 2}] * 20)
    assert all(found) and "in training" in found[0].what
    assert not any(alerts([{"shift": 2}] * 20, BARE))


def test_few_rows_prove_less_than_many():
    assert not alerts([{"rows": 12, "shares": [0.5, 0.2, 0.2, 0.1]}])[0]
    assert alerts([{"rows": 1200, "shares": [0.5, 0.2, 0.2, 0.1]}])[0]
    assert not any(
        alerts([{"rows": 20_000}] * 8 + [{"rows": 20_000, "shares": [0.27, 0.23, 0.25, 0.25]}] * 7)
    )


def test_a_swing_that_comes_each_weekend_is_no_drift_but_on_a_weekday_it_is():
    weekend = {"rows": 400, "shares": [0.55, 0.15, 0.15, 0.15]}
    found = alerts(([{"rows": 1000}] * 5 + [weekend] * 2) * 6 + [{"rows": 1000}, weekend])
    assert not any(found[12:-1]) and found[-1]
