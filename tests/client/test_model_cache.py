import gc
import weakref

import pytest
from helpers import classifier_of

from fewfed.client.meters.meter import Meter
from fewfed.client.model_cache import ModelCache
from fewfed.common.models.ref import ModelRef
from fewfed.common.protocol.config import ClientConfig
from fewfed.common.recipe.schema import Recipe


@pytest.fixture
def fetch(tiny_model):
    """A weak reference to what a cache gives for the run's model, with some of its ref changed."""
    model = classifier_of(tiny_model, {"layers": 1})
    recipe = Recipe.model_construct(task=model.task, tune=model.tune, stages=["gold"])
    setup = ClientConfig.of(recipe, model.source.fingerprint)

    def fetch(cache, keep=True, **changes):
        ref = ModelRef.of(setup).model_copy(update=changes)
        return weakref.ref(cache.get(ref, model.source, setup, Meter(cache.flops, None), keep=keep))

    return fetch


@pytest.mark.parametrize(("shared", "alive"), [(False, [3, 1]), (True, [3, 2, 1])])
def test_a_leader_of_two_levels_holds_only_its_own_model_and_its_last_student(fetch, shared, alive):
    cache, loaded = ModelCache(shared=shared), {}
    for depth in (3, 2, 3, 1, 3):
        model = fetch(cache, depth=depth)
        assert loaded.setdefault(depth, model)() is model()
    gc.collect()
    assert [depth for depth, model in loaded.items() if model()] == alive


def test_another_model_takes_the_place_of_the_one_held_unless_it_is_not_kept(fetch):
    cache = ModelCache()
    own, passing = fetch(cache), fetch(cache, keep=False, features_only=True)
    gc.collect()
    assert own() and not passing()
    other = fetch(cache, features_only=True)
    gc.collect()
    assert not own() and not other().task.prompted
