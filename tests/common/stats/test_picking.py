import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fewfed.common.stats.moments import unit_rows
from fewfed.common.stats.picking import by_entropy, doubt, nearest_centres, spread_out

CLUSTERS = np.repeat([0, 1, 2], [30, 20, 10])
POINTS = unit_rows(np.eye(3)[CLUSTERS] + np.random.default_rng(0).normal(0, 0.05, (60, 3)))


@given(st.integers(1, 12), st.integers(1, 15), st.integers(1, 12), st.booleans())
def test_a_choice_has_as_many_distinct_rows_as_it_can(size, count, kinds, sure):
    random = np.random.default_rng(size)
    points = spread_out(random.standard_normal((kinds, 4))[np.arange(size) % kinds])
    logits = np.tile([999.0, 0, 0] if sure else [0.5, 0.3, 0.2], (size, 1))
    for chosen in (
        nearest_centres(points, doubt(logits), points[:0], count, random),
        by_entropy(points, logits, count, random),
    ):
        assert len(set(chosen)) == len(chosen) == min(count, size)


def test_each_cluster_gives_its_most_typical_row_and_the_largest_comes_first():
    distances = np.linalg.norm(POINTS[:, None] - [POINTS[at == CLUSTERS].mean(0) for at in range(3)], axis=2)
    assert (
        nearest_centres(POINTS, np.ones(60), POINTS[:0], 3, np.random.default_rng(0))
        == distances.argmin(0).tolist()
    )


def test_a_cluster_that_has_a_label_gets_no_other():
    assert CLUSTERS[
        nearest_centres(POINTS, np.ones(60), np.eye(3)[:1], 2, np.random.default_rng(0))
    ].tolist() == [1, 2]


def test_the_published_rule_shares_the_budget_and_prefers_doubt():
    logits = np.where((np.arange(60) % 5 == 0)[:, None], 0, 99 * np.eye(3)[CLUSTERS])
    chosen = np.array(by_entropy(POINTS, logits, 6, np.random.default_rng(0)))
    assert np.bincount(CLUSTERS[chosen]).tolist() == [2, 2, 2] and not (chosen % 5).any()


def test_centres_gather_where_the_weight_is():
    weights = np.where(CLUSTERS == 2, 1, 1e-9)
    assert CLUSTERS[nearest_centres(POINTS, weights, POINTS[:0], 2, np.random.default_rng(0))].tolist() == [
        2,
        2,
    ]
