import shutil

import numpy as np
import pytest
import torch
from helpers import classifier_of

from fewfed.common.models.cache import Cache, Entry
from fewfed.common.models.features import Features, Precision

HALF = Precision(bf16=False, stored=np.float16)
TEXTS = [(" ".join(["cat", "red", "fig"][int(digit)] for digit in np.base_repr(at, 3)),) for at in range(40)]


def logits(features, **options):
    return torch.cat([block.logits for block in features.outputs(**options)])


def work_of(classifier, action):
    before = classifier.work.flops
    action()
    return classifier.work.flops - before


@pytest.mark.parametrize("limit_bytes", [0, 100_000, 10**9])
def test_a_hit_a_miss_and_a_deleted_cache_give_the_same_bits(tiny_model, tmp_path, limit_bytes):
    classifier, cache = classifier_of(tiny_model), Cache(tmp_path / "cache", limit_bytes)
    uncached, cached = Features(classifier, TEXTS, HALF), Features(classifier, TEXTS, HALF, cache)
    assert cached.prepared(21) == uncached.prepared(21)
    for _ in range(3):
        assert torch.equal(logits(cached), logits(uncached))
        assert torch.equal(logits(cached, cache_outputs=True), logits(uncached))
        cache.close()
        shutil.rmtree(tmp_path / "cache")


def test_frozen_layers_run_once(tiny_model, tmp_path):
    classifier = classifier_of(tiny_model, {"layers": 1})
    features = Features(classifier, TEXTS, HALF, Cache(tmp_path, 10**9))
    first, second = (work_of(classifier, lambda: logits(features)) for _ in range(2))
    assert second < first / 4
    logits(features, cache_outputs=True)
    assert work_of(classifier, lambda: logits(features, cache_outputs=True)) == 0


def test_remembered_outputs_follow_the_weights(tiny_model, tmp_path):
    classifier = classifier_of(tiny_model)
    features = Features(classifier, TEXTS, HALF, Cache(tmp_path, 10**9))
    before = logits(features, cache_outputs=True)
    classifier.load({"weights": classifier.weights() + 0.1})
    assert torch.equal(logits(features, cache_outputs=True), logits(features))
    assert not torch.equal(logits(features), before)


def test_another_cut_or_precision_does_not_read_this_ones_entries(tiny_model, tmp_path):
    cache = Cache(tmp_path, 10**9)
    logits(Features(classifier_of(tiny_model, {"layers": 1}), TEXTS, HALF, cache))
    for tune, precision in [({"layers": 2}, HALF), ({"layers": 1}, Precision(False, np.float32))]:
        classifier = classifier_of(tiny_model, tune)
        expected = logits(Features(classifier, TEXTS, precision))
        assert torch.equal(logits(Features(classifier, TEXTS, precision, cache)), expected)


def test_the_cache_stays_within_its_limit_and_a_scan_keeps_its_first_part(tmp_path):
    cache, value = Cache(tmp_path, 1_000_000), bytes(100_000)
    for at in range(30):
        cache.put([Entry(bytes([at]), value)])
    assert cache.size_bytes <= 1_000_000
    assert cache.get([b"\0"]) and not cache.get([bytes([29])])
    cache.put([Entry(b"urgent", value)], urgent=True)
    assert cache.get([b"urgent"]) and not cache.get([b"\0"])
    cache.close()

    later = Cache(tmp_path, 1_000_000)
    later.put([Entry(b"new", value)])
    assert later.get([b"new"])
