import tracemalloc

import numpy as np
import pytest

from fewfed.client.keep.pool import kept_count, kept_positions, nearest, representatives, votes
from fewfed.common.recipe.schema import Keep


def test_the_votes_of_seven_points_on_a_circle():
    angles = np.radians([0, 10, 25, 45, 170, 180, 195])
    graph, chosen = nearest(np.stack([np.cos(angles), np.sin(angles)], axis=1), 2), np.zeros(7, bool)
    assert votes(graph, chosen, 10).tolist() == [1, 3, 3, 1, 2, 2, 2]
    chosen[1] = True
    assert votes(graph, chosen, 10)[~chosen] == pytest.approx([1, 1.2, 0.1, 2, 2, 2])


def test_picks_match_the_definition_written_out():
    vectors = np.random.default_rng(0).normal(size=(300, 5)) + 3
    unit = vectors - vectors.mean(axis=0)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    near = [set(np.argsort(-unit @ row)[1:11]) for row in unit]
    picks = []
    for _ in range(20):
        strength = [10.0 ** -len(each & set(picks)) for each in near]
        scores = [
            sum(vote for vote, each in zip(strength, near, strict=True) if at in each) for at in range(300)
        ]
        picks.append(max(set(range(300)) - set(picks), key=lambda at: (scores[at], -at)))
    assert representatives(vectors, 20, neighbours=10).tolist() == picks


def test_a_small_pool_is_still_covered_when_neighbours_exceed_it():
    clusters = np.repeat(np.eye(4), 10, axis=0) + np.random.default_rng(0).normal(0, 0.01, (40, 4))
    assert sorted(representatives(clusters, 4, neighbours=150) // 10) == [0, 1, 2, 3]


@pytest.mark.parametrize(("size", "kept"), [(60, 60), (500, 200), (1009, 201)])
def test_small_pools_keep_a_minimum(size, kept):
    assert kept_count(size, Keep(rule="representative")) == kept


def test_memory_does_not_grow_with_the_pool():
    def peak_bytes(size):
        random = np.random.default_rng(0)
        vectors = (random.normal(size=8).astype(np.float32) for _ in range(size))
        tracemalloc.start()
        kept = kept_positions(vectors, size, Keep(rule="representative", share=0.01, minimum=1, neighbours=5))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(set(kept)) == size // 100 and kept.max() > 0.9 * size
        return peak

    assert peak_bytes(20_000) < 1.2 * peak_bytes(5_000)
