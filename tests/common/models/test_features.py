import shutil

import numpy as np
import pytest
import torch
from helpers import classifier_of

from fewfed.common.backends.torch import batches
from fewfed.common.models.cache import Entry, FeatureCache
from fewfed.common.models.features import EXACT, Features
from fewfed.common.models.saved import build_encoder

HALF = "fp32"  # whose frozen outputs are stored in half precision
TEXTS = [(" ".join(["cat", "red", "fig"][int(digit)] for digit in np.base_repr(at, 3)),) for at in range(40)]


def logits(features, **options):
    return np.concatenate([block.logits for block in features.outputs(**options)])


def work_of(classifier, action):
    before = classifier.work.flops
    action()
    return classifier.work.flops - before


@pytest.mark.parametrize("limit_bytes", [0, 100_000, 10**9])
def test_a_hit_a_miss_and_a_deleted_cache_give_the_same_bits(tiny_model, tmp_path, limit_bytes):
    classifier, cache = classifier_of(tiny_model), FeatureCache(tmp_path / "cache", limit_bytes)
    uncached, cached = Features(classifier, TEXTS, HALF), Features(classifier, TEXTS, HALF, cache)
    assert batches.prepared(cached, 21) == batches.prepared(uncached, 21)
    for _ in range(3):
        assert np.array_equal(logits(cached), logits(uncached))
        assert np.array_equal(logits(cached, cache_outputs=True), logits(uncached))
        cache.close()
        shutil.rmtree(tmp_path / "cache")


def test_frozen_layers_run_once(tiny_model, tmp_path):
    classifier = classifier_of(tiny_model, {"layers": 1})
    features = Features(classifier, TEXTS, HALF, FeatureCache(tmp_path, 10**9))
    first, second = (work_of(classifier, lambda: logits(features)) for _ in range(2))
    assert second < first / 4
    logits(features, cache_outputs=True)
    assert work_of(classifier, lambda: logits(features, cache_outputs=True)) == 0


def test_remembered_outputs_follow_the_weights(tiny_model, tmp_path):
    classifier = classifier_of(tiny_model)
    features = Features(classifier, TEXTS, HALF, FeatureCache(tmp_path, 10**9))
    before = logits(features, cache_outputs=True)
    classifier.load({"weights": classifier.weights() + 0.1})
    assert np.array_equal(logits(features, cache_outputs=True), logits(features))
    assert not np.array_equal(logits(features), before)


def test_another_cut_or_precision_does_not_read_this_ones_entries(tiny_model, tmp_path):
    cache = FeatureCache(tmp_path, 10**9)
    logits(Features(classifier_of(tiny_model, {"layers": 1}), TEXTS, HALF, cache))
    for tune, precision in [({"layers": 2}, HALF), ({"layers": 1}, EXACT)]:
        classifier = classifier_of(tiny_model, tune)
        expected = logits(Features(classifier, TEXTS, precision))
        assert np.array_equal(logits(Features(classifier, TEXTS, precision, cache)), expected)


def test_entries_of_format_1_are_still_found(tiny_model):
    classifier = classifier_of(tiny_model, {"layers": 1})
    assert classifier.cache_space(HALF).endswith(" 2 Precision(bf16=False, stored=<class 'numpy.float16'>)")


def test_building_a_model_leaves_the_random_numbers_of_training_alone(tiny_model):
    model, before = classifier_of(tiny_model, prompt=False), torch.get_rng_state()
    build_encoder(model.source, model.task, model.tune)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_cache_stays_within_its_limit_and_a_scan_keeps_its_first_part(tmp_path):
    cache, value = FeatureCache(tmp_path, 1_000_000), bytes(100_000)
    for at in range(30):
        cache.put([Entry(bytes([at]), value)])
    assert cache.size_bytes <= 1_000_000
    assert cache.get([b"\0"]) and not cache.get([bytes([29])])
    cache.put([Entry(b"urgent", value)], urgent=True)
    assert cache.get([b"urgent"]) and not cache.get([b"\0"])
    cache.close()

    later = FeatureCache(tmp_path, 1_000_000)
    later.put([Entry(b"new", value)])
    assert later.get([b"new"])
