import gc
import weakref

import pytest
from helpers import classifier_of

from fewfed.client.model_cache import ModelCache


@pytest.mark.parametrize(("shared", "alive"), [(False, [3, 1]), (True, [3, 2, 1])])
def test_a_leader_of_two_levels_holds_only_its_own_model_and_its_last_student(tiny_model, shared, alive):
    model_cache, model, loaded = ModelCache(shared=shared), classifier_of(tiny_model, {"layers": 1}), {}
    for depth in (3, 2, 3, 1, 3):
        wanted = model.source, model.task, model.tune.at(depth)
        if not model_cache.holding(*wanted):
            assert depth not in loaded
            loaded[depth] = weakref.ref(model_cache.load(*wanted))
    gc.collect()
    assert [depth for depth, classifier in loaded.items() if classifier()] == alive
