import numpy as np
import pytest

from fewfed.strategies.centring import head_of

MEANS = np.array([[101.0, 5.0], [99.0, 5.0]])  # the first feature tells the predicted classes apart


def head(gold_means, counts=(90.0, 10.0)):
    counts = np.array(counts)[:, None]
    return head_of(
        {
            "counts": counts[:, 0],
            "logits": np.array([[7.0, 0.0], [3.0, 4.0]]) * counts,  # class 0 is favoured by 3
            "features": MEANS * counts,
            "squares": (counts * (MEANS**2 + 1)).sum(axis=0),
            "gold_counts": np.array([8.0, 8.0]),
            "gold_features": 8 * gold_means,
        }
    )


@pytest.mark.parametrize("counts", [(90.0, 10.0), (5.0, 50.0)])
def test_a_preference_is_removed_however_skewed_the_pools(counts):
    unrelated = head(np.array([[100.0, 9.0], [100.0, 1.0]]), counts)
    assert unrelated["head_bias"] == pytest.approx([-5, -2])
    assert not unrelated["head_weight"].any()


def test_prototypes_count_as_far_as_gold_labels_bear_them_out():
    def margins(gold_means):
        fitted = head(gold_means)
        logits = MEANS @ fitted["head_weight"].T + fitted["head_bias"] + [5, 2]
        return logits[:, 0] - logits[:, 1]

    assert margins(MEANS) == pytest.approx([6, -6])  # 1.5 times the prompt's margin of 4
    assert margins((MEANS + MEANS.mean(axis=0)) / 2) == pytest.approx([1.5, -1.5])
    assert margins(MEANS[::-1]) == pytest.approx([0, 0])
