import pytest
from helpers import classifier_of

from fewfed.deploy.simulation.tiny import write_model


def test_a_standard_layer_uploads_11h_biases_or_12h2_plus_13h_weights(tmp_path):
    model, width = write_model(tmp_path, intermediate_size=128), 32

    def per_layer(rule):
        one, two = (
            len(classifier_of(model, {"rule": rule, "layers": layers}).weights()) for layers in (1, 2)
        )
        return two - one

    assert per_layer("bias") == 11 * width
    assert per_layer("all") == 12 * width**2 + 13 * width


def test_layer_1_is_not_mistaken_for_layer_11(tmp_path):
    names = classifier_of(write_model(tmp_path, num_hidden_layers=12), {"layers": 1}).trainable
    assert {name.split(".")[4] for name in names if ".layer." in name} == {"11"}


@pytest.mark.parametrize("rule", ["bias", "lora"])
def test_no_embedding_tensor_moves(tiny_model, rule):
    names = classifier_of(tiny_model, {"rule": rule}).trainable
    assert len(names) > 3
    assert not [name for name in names if "embeddings" in name or "decoder" in name]


def test_lora_trains_adapters_of_the_top_layers_alone(tiny_model):
    classifier = classifier_of(tiny_model, {"rule": "lora", "layers": 1, "rank": 2})
    assert classifier.cut == 2
    assert len(classifier.weights()) == 2 * (2 * 32 * 2) + 3  # query and value, and three label words
