from itertools import count

import numpy as np
import pytest
from helpers import play

from fewfed.common.protocol.fes import CentreSums, SketchSum
from fewfed.common.protocol.model import Parameters
from fewfed.common.stats.prototypes import head_of
from fewfed.common.stats.sketch import sketch_of, whitened
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.fes.centring import Closing

MEANS = np.array([[101.0, 5.0], [99.0, 5.0]])  # the first feature tells the predicted classes apart


def head(gold_means, counts=(90.0, 10.0)):
    counts = np.array(counts)[:, None]
    return head_of(
        CentreSums(
            **{
                "counts": counts[:, 0],
                "logits": np.array([[7.0, 0.0], [3.0, 4.0]]) * counts,  # class 0 is favoured by 3
                "features": MEANS * counts,
                "squares": (counts * (MEANS**2 + 1)).sum(axis=0),
                "gold_counts": np.array([8.0, 8.0]),
                "gold_features": 8 * gold_means,
            }
        )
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


def test_sketches_add_up_and_invert_a_scatter_of_low_rank():
    random = np.random.default_rng(0)
    rows, vectors = random.standard_normal((30, 200)), random.standard_normal((3, 200))
    sketch = (sketch_of(rows[:7]) + sketch_of(rows[7:])).astype(np.float32)
    expected = vectors @ np.linalg.inv(rows.T @ rows / 10 + np.eye(200))
    assert whitened(vectors, sketch, 10) == pytest.approx(expected, abs=1e-3)
    assert whitened(vectors, 0 * sketch, 10) == pytest.approx(vectors)


def test_a_sketch_lets_the_head_ignore_what_varies_within_classes():
    random = np.random.default_rng(0)
    truth = np.eye(2)[np.arange(400) % 2]
    telling = truth[:, :1] * (np.arange(300) < 150)
    features = telling + 3 * random.standard_normal((400, 1)) + 0.3 * random.standard_normal((400, 300))
    means = truth.T @ features / 200
    sums = {"counts": truth.sum(0), "logits": 200 * np.eye(2), "features": 200 * means}
    sums |= {"squares": (features**2).sum(0), "gold_counts": truth.sum(0), "gold_features": 200 * means}
    residuals = features - truth @ means

    def accuracy(fitted):
        return truth[
            np.arange(400), (features @ fitted["head_weight"].T + fitted["head_bias"]).argmax(1)
        ].mean()

    sums, sketch = CentreSums(**sums), sketch_of(residuals / (1.1 * residuals.var(axis=0)) ** 0.5)
    assert accuracy(head_of(sums)) < 0.7 < 0.95 < accuracy(head_of(sums, sketch))


@pytest.mark.parametrize(("labellers", "read"), [(0, 2), (1, 2), (6, 6), (12, 8)])
def test_the_closing_prefers_pools_that_have_been_labelled(labellers, read):
    clients = {f"d{at}": ClientInfo(pool=9, pseudo=int(at < labellers)) for at in range(20)}
    state = State(Parameters({"weights": np.zeros(1)}), clients)
    pools = next(Closing(0, devices=2).round(state)).queries[0].request.pools
    assert len(pools) == read and (labellers < 2 or all(clients[name].pseudo for name in pools))


def closing_exchanges(*, brief=False, pool=9):
    def answer(query, name):
        if query.request.verb == "sketch":
            return SketchSum(sketch=sketch_of(np.eye(2)))
        favoured = np.array([[next(calls) + 5.0, 0.0], [0.0, 4.0]])  # so that no two heads are alike
        sums = {"counts": np.ones(2), "logits": favoured, "features": MEANS, "squares": (MEANS**2 + 1).sum(0)}
        return CentreSums(**sums, gold_counts=np.ones(2), gold_features=MEANS)

    calls = count()
    clients = {f"d{at}": ClientInfo(pool=pool, pseudo=pool, gold=int(at == 0)) for at in range(4)}
    return play(
        Closing(0, 2, brief=brief).round(State(Parameters({"weights": np.zeros(1)}), clients)), answer
    )[1]


@pytest.mark.parametrize(("brief", "senders"), [(False, [1, 4, 4, 4]), (True, [2])])
def test_each_fit_of_the_closing_sorts_the_pools_by_the_head_before(brief, senders):
    sketched = [each for each in closing_exchanges(brief=brief) if each.request.verb == "sketch"]
    assert [len(each.snapshots) for each in sketched] == senders
    assert len({str(each.model.get("head_bias")) for each in sketched}) == len(senders)


@pytest.mark.parametrize(("pool", "fits"), [(9, 4), (0, 1)])
def test_the_closing_begins_with_the_gold_examples_and_whitens_every_head(pool, fits):
    exchanges = closing_exchanges(pool=pool)
    assert [each.request.verb for each in exchanges] == ["centre", "sketch"] * fits
    assert [bool(each.request.pools) for each in exchanges[::2]] == [False] + [True] * (fits - 1)
