"""Dealing pods, and what the server can and cannot work out from their masked replies."""

from functools import cache
from itertools import combinations

import numpy as np
import pytest
from pods import LAYOUT, MODEL, REQUEST, RUN, Member

from fewfed.client import masking
from fewfed.common.protocol.consent import Consent
from fewfed.common.protocol.description import Description
from fewfed.common.protocol.masks import Reveal
from fewfed.common.protocol.payload import Payload
from fewfed.common.seeds import generator
from fewfed.server.clients.aggregator import OFFLINE, Aggregation
from fewfed.server.clients.pods import dealt, intact, maskings_of
from fewfed.strategies.core.exchange import sample

NAMES, PODS = "abcdefghij", ["abc", "def", "ghij"]


class Site:
    """Each device's update is another power of two, so a total says who is in it."""

    def __init__(self, folder):
        self.members = {name: Member(folder / name, (2.0**-at / 8, 0)) for at, name in enumerate(NAMES)}
        self.pods = [{name: self.members[name].key for name in pod} for pod in PODS]

    def asked(self, spoil=lambda name, request: request, offline=""):
        self.aggregation, self.trips = Aggregation(REQUEST, MODEL, LAYOUT, NAMES, self.pods, RUN), 0
        self.maskings = self.aggregation.due(dict.fromkeys(offline, OFFLINE))
        requests = {
            name: spoil(name, each.attached(REQUEST.payload(MODEL))) for name, each in self.maskings.items()
        }
        return {name: self.members[name].answer(request) for name, request in requests.items()}

    def counted(self, replies, mute="", last_move=None):
        def ask(requests):
            self.trips += 1
            return {
                name: OFFLINE if name in mute else self.answer(name, each.to_bytes())
                for name, each in requests.items()
            }

        self.aggregation.settle(replies, ask, last_move)
        total = self.aggregation.total()
        assert total.sums.delta[0] == sum(self.members[name].delta[0] for name in total.senders)
        return "".join(total.senders)

    @cache  # noqa: B019
    def answer(self, name, request):
        return self.members[name].answer(Payload.from_bytes(request))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_every_dropout_that_leaves_a_pod_sums_exactly_with_one_repair(site):
    replies, patterns = site.asked(), 0
    for gone in (set(each) for count in range(11) for each in combinations(NAMES, count)):
        whole, site.trips = "".join(pod for pod in PODS if gone.isdisjoint(pod)), 0
        site.aggregation._seeds = {name: {} for name in NAMES}
        assert site.counted(replies | dict.fromkeys(gone, OFFLINE)) == whole
        assert site.trips == bool(gone and whole)
        patterns += bool(whole)
    assert patterns == 289


def test_a_pod_that_is_known_to_be_away_costs_no_repair_and_a_dropout_in_repair_costs_its_pod(site):
    replies = site.asked(offline="e")
    assert ("".join(replies), site.counted(replies), site.trips) == ("abcghij", "abcghij", 0)
    assert "incomplete without e" in site.aggregation.failures["d"].error
    assert (site.counted(site.asked() | {"a": OFFLINE}, mute="h"), site.trips) == ("def", 2)


def test_with_every_outer_seed_the_server_learns_only_the_pods_sums(site, monkeypatch):
    """A row for each mask that stays hidden. The combinations of replies that cancel them all can be read."""
    hidden, add_mask = {}, masking.add_mask
    places = {site.members[name].key: at for at, name in enumerate(NAMES)}

    def noting(words, seed, own, other):
        hidden.setdefault(seed, np.zeros(len(NAMES)))[places[own]] = 1 if own < other else -1
        add_mask(words, seed, own, other)

    def readable(rows):
        _, sizes, directions = np.linalg.svd(rows)
        free = directions[(sizes > 1e-9).sum() :]
        return len(free), [
            name for name, weight in zip(NAMES, (free**2).sum(axis=0), strict=True) if weight > 0.999
        ]

    monkeypatch.setattr(masking, "add_mask", noting)
    site.asked()
    everything = list(hidden.values())
    assert readable(everything) == (1, [])
    for name, member in site.members.items():
        reply = member.answer(Reveal(nonce=site.maskings[name].nonce, neighbours=list(places)).payload())
        for seed in reply.arrays["seeds"]:
            hidden.pop(bytes(seed), None)
    assert readable(list(hidden.values())) == (3, [])
    # The negative control: had the others given up their seeds with a alone, its late reply could be read.
    assert readable([row for row in everything if not row[0]]) == (2, ["a"])


def test_a_device_that_was_sent_another_model_spoils_only_its_pod(site):
    replies = site.asked(lambda name, sent: Payload(sent.fields, {"weights": np.ones(2) + (name == "e")}))
    assert site.counted(replies) == "abcghij" and site.aggregation.opened
    assert "failed the checks" in site.aggregation.failures["d"].error


def test_a_spoilt_word_or_an_absurd_update_is_traced_to_its_pod(site):
    replies = site.asked()
    replies["b"].arrays["words"][3] ^= np.uint64(1)
    assert site.counted(replies) == "defghij"
    site.members["j"].delta[0] = 64
    assert site.counted(site.asked(), last_move=0.05) == "abcdef"
    assert "absurdly large" in site.aggregation.failures["g"].error


def described(names, gold="", **consents):
    usual = {"version": "", "board": "pi4", "pool": 1}
    return {
        name: Description(
            name=name, key=key_of(name), gold=name in gold, consent=consents.get(name, Consent()), **usual
        )
        for name in names
    }


def key_of(name):
    return f"{ord(name):064x}"


def spelt(pods):
    return sorted("".join(sorted(pod)) for pod in pods)


@pytest.mark.parametrize(
    ("devices", "levels", "pods"),
    [
        (described("ab"), {}, []),
        (described("abcde"), {}, ["abcde"]),
        (described("abc") | {"a": described("a")["a"].model_copy(update={"pool": 0})}, {}, []),
        (described("abcdef") | {"a": described("a")["a"].model_copy(update={"pool": 0})}, {}, ["abcdef"]),
        (described(NAMES), {}, ["abcj", "def", "ghi"]),
        (described("abcdefg", gold="bdfg"), {}, ["ace", "bdfg"]),
        (described("abcdef", gold="bdfa"), {}, ["abcdef"]),
        (described("abcdefgh"), dict(zip("abcdefgh", [1, 2, 1, 2, 1, 2, 3, 3], strict=True)), ["ace", "bdf"]),
        (described("abcdefg", g=Consent(min_pod=4)), {}, ["abcg", "def"]),
        (described("abcd", d=Consent(min_pod=5)), {}, ["abc"]),
        (
            described("abcdef", gold="abc", f=Consent(pod_mates=[key_of("a"), key_of("e")])),
            {},
            ["aef", "bcd"],
        ),
    ],
)
def test_pods_follow_levels_labels_and_owners(devices, levels, pods):
    assert spelt(dealt([], devices, levels, fixed=False)) == pods


def test_a_newcomer_waits_for_a_pod_of_its_own_or_for_the_next_run():
    [pod] = pods = dealt([], described("abc"), {}, fixed=False)
    assert spelt(dealt(pods, described("abcde"), {}, fixed=True)) == ["abc"]
    assert spelt(dealt(pods, described("abcdef"), {}, fixed=True)) == ["abc", "def"]
    assert spelt(dealt(pods, described("abcd"), {}, fixed=False)) == ["abcd"]
    assert intact(pod, described("abcd"), {}) and not intact(pod, described("abd"), {})
    assert not intact(pod | {"a": key_of("z")}, described("abc"), {})


def test_neighbours_are_mutual_and_at_most_sixteen():
    pods = dealt([], described(map(chr, range(200, 300))), {}, fixed=False)
    near = {key_of(name): each.neighbours for name, each in maskings_of(RUN, pods, 100).items()}
    assert all(12 < len(keys) <= 16 and all(own in near[key] for key in keys) for own, keys in near.items())


def test_sampling_takes_whole_pods_and_a_spare_one_for_any_extra():
    for seed in range(10):
        for count, extra, pods in [(1, 0, 1), (5, 0, 2), (3, 1, 2)]:
            chosen = set(sample(NAMES, count, generator(seed), PODS, extra))
            assert sorted(len(chosen & set(pod)) / len(pod) for pod in PODS) == [0] * (3 - pods) + [1] * pods
