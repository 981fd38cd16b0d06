import numpy as np

from fewfed.client.label.rules import by_quota, most_confident


def pool(first, second):
    """The model is surer of the first class."""
    chances = np.concatenate([np.linspace(0.99, 0.97, first), np.linspace(0.02, 0.1, second)])
    chances[first:] += 0.03
    return np.stack([chances, 1 - chances], axis=1)


def test_plain_confidence_collapses_onto_one_class_and_quotas_do_not():
    assert most_confident(pool(50, 50), 20)[1].tolist() == [0] * 20
    chosen, labels = by_quota(pool(50, 50), 20)
    assert sorted(chosen) == [*range(10), *range(50, 60)]
    assert (labels == (chosen >= 50)).all()


def test_quotas_follow_a_skewed_devices_own_shares():
    assert np.bincount(by_quota(pool(80, 20), 20)[1]).tolist() == [16, 4]


def test_a_doubtful_example_of_a_class_that_the_device_lacks_gets_no_quota():
    chances = np.array([[0.95, 0.05]] * 98 + [[0.45, 0.55]] * 2)
    assert set(by_quota(chances, 100)[1]) == {0}


def test_ties_go_to_the_lowest_index():
    assert most_confident(np.full((5, 2), 0.5), 2)[0].tolist() == [0, 1]
