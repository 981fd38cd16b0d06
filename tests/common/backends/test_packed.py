"""The fast path against the stock forward pass."""

import pytest
import torch
import transformers
from helpers import TEXTS, classifier_of
from torch.nn.utils.rnn import pad_sequence

from fewfed.common.backends.torch import batches
from fewfed.common.backends.torch.text import packed
from fewfed.common.models.features import Features
from fewfed.deploy.simulation.tiny import write_model

FAMILIES = ["roberta", "xlm-roberta", "bert", "distilbert"]
LABELS = torch.tensor([0, 1, 2, 1])


def without_dropout(folder, family):
    names = (
        ["dropout", "attention_dropout"]
        if family == "distilbert"
        else ["hidden_dropout_prob", "attention_probs_dropout_prob"]
    )
    write_model(folder, family, **dict.fromkeys(names, 0.0))
    # Biases start at zero, which would hide a forgotten one.
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    torch.manual_seed(1)
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            tensor.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return model


def stock_logits(model, classifier):
    batch = [classifier.text.encode(text) for text in TEXTS]
    ids = pad_sequence([torch.tensor(text.ids) for text in batch], batch_first=True, padding_value=1)
    logits = model(input_ids=ids, attention_mask=ids != 1).logits
    return logits[range(len(batch)), [text.mask_at for text in batch]][
        :, classifier.text.verbalizer().token_ids
    ]


@pytest.mark.parametrize("tune", [{"layers": 2}, {"layers": 1}, {"rule": "bias"}, {"rule": "all"}], ids=str)
@pytest.mark.parametrize("family", [*FAMILIES, "electra"])
def test_logits_and_gradients_match_the_stock_model(tmp_path, family, tune):
    stock = without_dropout(tmp_path, family)
    classifier = classifier_of(tmp_path, tune)
    assert classifier.fast == (family in FAMILIES)
    features = Features(classifier, TEXTS)
    ours = classifier(*batches.batch(features, [batches.prepared(features, at) for at in range(len(TEXTS))]))[
        0
    ].cpu()
    theirs = stock_logits(stock, classifier)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)

    for logits in (ours, theirs):
        torch.nn.functional.cross_entropy(logits, LABELS).backward()
    expected = {f"model.{name}": tensor.grad for name, tensor in stock.named_parameters()}
    expected["word_bias"] = stock.get_output_embeddings().bias.grad[classifier.text.verbalizer().token_ids]
    assert max(expected[name].abs().max() for name in classifier.trainable) > 0.01
    for name, tensor in classifier.trainable.items():
        torch.testing.assert_close(tensor.grad.cpu(), expected[name], atol=1e-4, rtol=0, msg=name)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fp16_cache_stays_within_its_bound(tmp_path, family):
    stock, classifier = without_dropout(tmp_path, family), classifier_of(tmp_path)
    [block] = Features(classifier, TEXTS, "fp32").outputs()
    assert 0 < (torch.tensor(block.logits) - stock_logits(stock, classifier)).abs().max() < 1e-2


@pytest.mark.parametrize("family", ["bert", "electra"])
def test_without_a_prompt_the_features_are_the_mean_of_the_last_layer(tmp_path, family):
    stock, classifier = without_dropout(tmp_path, family), classifier_of(tmp_path, prompt=False)
    [block] = Features(classifier, TEXTS).outputs()
    for text, features in zip(TEXTS, block.features, strict=True):
        states = stock.base_model(torch.tensor([classifier.text.encode(text).ids])).last_hidden_state
        torch.testing.assert_close(torch.tensor(features), states[0].mean(0), atol=1e-4, rtol=0)


def test_dropout_is_on_in_training_and_never_in_frozen_layers(tiny_model):
    features = Features(classifier_of(tiny_model), TEXTS)
    assert batches.prepared(features, 1) == batches.prepared(features, 1)
    first, second = (
        features.encoder(*batches.batch(features, [batches.prepared(features, 1)]))[0] for _ in range(2)
    )
    assert not torch.equal(first, second)


@pytest.mark.parametrize("tune", [{"rule": "bias"}, {"rule": "lora"}, {"rule": "all"}], ids=str)
@pytest.mark.parametrize("limit", ["LONGEST_KEPT_ATTENTION", "MOST_TOKEN_LAYERS"])
def test_activations_made_again_keep_less_and_give_the_same_gradients(tiny_model, monkeypatch, limit, tune):
    classifier = classifier_of(tiny_model, tune)
    features, trainable = Features(classifier, TEXTS), classifier.trainable
    batch = batches.batch(features, [batches.prepared(features, at) for at in range(len(TEXTS))])

    def backward():
        kept, stand_ins = [], {name: tensor + 0.05 for name, tensor in trainable.items()}
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda x: x):
            logits = torch.func.functional_call(classifier, stand_ins, tuple(batch))[0]
        loss = torch.nn.functional.cross_entropy(logits.cpu(), LABELS)
        return sum(each.nbytes for each in kept), torch.autograd.grad(loss, list(trainable.values()))

    bytes_kept, expected = backward()
    monkeypatch.setattr(packed, limit, 1)
    bytes_remade, gradients = backward()
    assert bytes_remade < bytes_kept
    torch.testing.assert_close(gradients, expected)


def test_counted_work_agrees_with_torchs_counter(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    classifier = classifier_of(write_model(tmp_path, hidden_size=128, intermediate_size=512))
    with FlopCounterMode(display=False) as counter:
        list(Features(classifier, TEXTS).outputs())
    assert classifier.work.flops == pytest.approx(counter.get_total_flops(), rel=0.05)
