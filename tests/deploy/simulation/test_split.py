from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewfed.common.data.examples import Example
from fewfed.common.errors import InputError
from fewfed.common.recipe.schema import Split
from fewfed.common.seeds import sample
from fewfed.deploy.simulation.split import deal

EXAMPLES = [Example((str(at),), "abcd"[at % 4]) for at in range(400)]
SKEWS = st.sampled_from([None, 0.001, 1, 100])


def dealt(**split):
    return deal([EXAMPLES[at] for at in sample(400, split.get("rows"), 0, "rows")], Split(**split), seed=0)


@given(st.integers(1, 30), SKEWS, SKEWS, st.sampled_from(["devices", "server"]))
def test_rows_and_gold_rows_do_not_depend_on_the_dealing(devices, class_skew, label_skew, labels_at):
    shares = dealt(
        rows=100,
        labels=16,
        devices=devices,
        class_skew=class_skew,
        label_skew=label_skew,
        labels_at=labels_at,
    )
    everything = Counter(example for share in shares.values() for example in share)
    assert everything == Counter(dealt(rows=100, labels=16)["device-1"])
    assert sum(example.label is not None for example in everything) == 16
    assert all(shares.values())


def test_skews():
    def gold(**split):
        return sorted(
            sum(bool(each.label) for each in share) for share in dealt(devices=4, labels=64, **split).values()
        )

    def purity(**split):
        return (
            sum(
                max(Counter(each.label for each in share).values())
                for share in dealt(devices=8, **split).values()
            )
            / 400
        )

    assert gold(label_skew=0.001) == [0, 0, 0, 64]
    assert gold(label_skew=1e6) == [16] * 4
    assert purity(class_skew=0.1) > 0.65 and purity() < 0.4


def test_balanced_labels_at_the_server():
    shares = dealt(devices=2, labels=8, balanced=True, labels_at="server")
    assert Counter(example.label for example in shares.pop("server")) == dict.fromkeys("abcd", 2)
    assert {example.label for share in shares.values() for example in share} == {None}


def test_owners_become_safe_distinct_names():
    owners = ["../x", "x", "Server", "server ", "a/b"]
    shares = deal(EXAMPLES[:5], Split(by="owner"), 0, owners)
    assert {name: len(share) for name, share in shares.items()} == {"x": 1, "x_": 1, "server_": 2, "a-b": 1}


@pytest.mark.parametrize("split", [{"rows": 10, "labels": 11}, {"rows": 3, "devices": 4}])
def test_asking_for_more_than_there_is(split):
    with pytest.raises(InputError, match="Lower split"):
        dealt(**split)
