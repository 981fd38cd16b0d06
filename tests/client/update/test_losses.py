"""(FL)²'s thresholds and sharpness loss, and its baselines' losses."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TEXTS, classifier_of
from torch.nn import functional

from fewfed.client.label.rules import class_thresholds, learning_status, passing
from fewfed.client.update.context import Labelled, TrainContext
from fewfed.client.update.loop import train
from fewfed.client.update.losses import FedCon, FedMatchLoss, Mixup, Plain, Sharpness, perturbation
from fewfed.common.models.features import Features, ProgressCallback
from fewfed.common.recipe.schema import Update
from fewfed.deploy.simulation.tiny import write_model

ROWS = np.array([[0.96, 0.02, 0.02], [0.6, 0.3, 0.1], [0.3, 0.4, 0.3], [0.2, 0.3, 0.5]])


def test_adaptive_thresholds():
    assert learning_status(ROWS) == pytest.approx(0.615)
    assert class_thresholds(ROWS) == pytest.approx([0.615, 0.304515, 0.274660], abs=1e-6)
    assert [each.tolist() for each in passing(ROWS, class_thresholds(ROWS))] == [[0, 2, 3], [0, 1, 2]]
    assert passing(ROWS, 0.95)[0].tolist() == [0]


def test_the_perturbation():
    weights = {"weight": torch.tensor([2.0, -1.0]), "bias": torch.tensor([5.0])}
    shift = perturbation(weights, {"weight": torch.tensor([1.0, 2.0])}, 0.1)["weight"]
    assert shift.tolist() == pytest.approx([0.141775, 0.071595], abs=1e-6)
    shifts = perturbation(weights, {"weight": torch.tensor([1.0, 2.0]), "bias": torch.tensor([3.0])}, 0.1)
    assert torch.cat([shifts["weight"] / torch.tensor([2.01, 1.01]), shifts["bias"]]).norm() == pytest.approx(
        0.1
    )
    assert perturbation(weights, {"bias": torch.zeros(1)}, 0.1)["bias"].tolist() == [0]


def lesson_of(model, sure, **update):
    classifier = classifier_of(model)
    features = Features(classifier, TEXTS)
    examples = [Labelled(features, at, at % 3, sure=at in sure) for at in range(4)]
    return TrainContext(classifier, examples, Update(**update), np.random.default_rng(0))


def gradient(kind, training):
    torch.manual_seed(0)
    kind(training).backward(training.examples)
    return torch.cat([tensor.grad.flatten() for tensor in training.classifier.trainable.values()])


@pytest.mark.parametrize(("sure", "radius"), [([], 0.1), ([0, 1], 0.0)])
def test_with_no_radius_or_no_sure_example_the_step_is_plain(tiny_model, sure, radius):
    ours, plain = (gradient(kind, lesson_of(tiny_model, sure, radius=radius)) for kind in (Sharpness, Plain))
    assert torch.equal(ours, plain)


def test_the_sharpness_gradient_is_that_of_the_steps_done_slowly(tmp_path):
    model = write_model(tmp_path, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    training = lesson_of(model, [1, 3], radius=0.5)
    untouched, ours = training.classifier.weights(), gradient(Sharpness, training)
    assert np.array_equal(training.classifier.weights(), untouched)

    slow = lesson_of(model, [])
    classifier, part, sure = slow.classifier, slow.whole(slow.examples), [1, 3]

    def flat(loss):
        return torch.cat(
            [each.flatten() for each in torch.autograd.grad(loss, classifier.trainable.values())]
        )

    fitting = flat(functional.cross_entropy(classifier(*part.batch)[0], part.labels))
    ascent = flat(functional.cross_entropy(classifier(*part.batch)[0][sure], part.labels[sure]))
    before = classifier(*part.batch)[0].softmax(dim=1).detach()
    classifier.load({"weights": untouched + 0.5 * (ascent / ascent.norm()).numpy()})  # all are biases
    after = classifier(*part.batch)[0].log_softmax(dim=1)
    consistency = flat((before * (before.log() - after))[sure].sum() / 4)
    assert consistency.norm() > 0.01
    assert torch.allclose(ours, fitting + consistency, atol=1e-5)


def test_both_passes_have_the_same_view_and_dropout(tiny_model):
    training, outputs = lesson_of(tiny_model, [0, 1, 2, 3], radius=1e-12, view="strong"), []
    training.classifier.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    for _ in range(2):
        Sharpness(training).backward(training.examples)
    assert torch.allclose(outputs[0], outputs[1]) and not torch.allclose(outputs[0], outputs[2])


def test_a_strong_view_of_a_text_keeps_its_mask_and_its_cached_rows(tiny_model):
    training = lesson_of(tiny_model, [])
    whole, strong = (training.whole(training.examples, view).batch for view in ("weak", "strong"))
    assert len(strong.tensor) == sum(text.length for text in strong.items) < len(whole.tensor)
    assert [text.ids[text.mask_at] for text in strong.items] == [4] * 4
    assert torch.equal(strong.tensor[strong.items[0].mask_at], whole.tensor[whole.items[0].mask_at])


def test_mixup_adds_the_loss_of_mixed_outputs_under_both_labels(tmp_path):
    model = write_model(tmp_path, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    ours, slow = gradient(Mixup, lesson_of(model, [])), lesson_of(model, [])
    share, others = slow.random.beta(0.75, 0.75), slow.random.integers(4, size=4)
    part = slow.whole(slow.examples)
    logits, truth = slow.classifier(*part.batch)[0], functional.one_hot(part.labels).float()
    mixed = [share * each + (1 - share) * each[others] for each in (logits, truth)]
    loss = functional.cross_entropy(logits, truth) + functional.cross_entropy(*mixed)
    expected = torch.autograd.grad(loss, slow.classifier.trainable.values())
    assert torch.allclose(ours, torch.cat([each.flatten() for each in expected]), atol=1e-5)


def test_fedmatch_follows_two_agreeing_peers_and_pulls_its_halves_together(tmp_path):
    model = write_model(tmp_path, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    training, slow = lesson_of(model, [], pull=0.5), lesson_of(model, [])
    weights = training.classifier.weights()
    training.received.update(sigma=weights - 1, peers=np.stack([weights] * 2))
    guesses = slow.classifier(*slow.whole(slow.examples).batch)[0].argmax(dim=1).tolist()
    assert guesses != [example.label for example in slow.examples]
    outvoted = replace(slow, examples=[replace(each, label=guesses[each.position]) for each in slow.examples])
    pull = torch.tensor(2 - weights)  # of (sigma - psi)^2 / 2, where psi is 1
    assert torch.allclose(gradient(FedMatchLoss, training), gradient(Plain, outvoted) + pull, atol=1e-4)


def test_fedcon_trains_only_the_backbone_on_a_pool(tiny_model):
    training = lesson_of(tiny_model, [], view="strong")
    loss = FedCon(training)
    loss.backward(training.examples)
    idle = [name for name, tensor in training.classifier.trainable.items() if tensor.grad is None]
    assert idle == ["word_bias"] and loss.private[0].grad.any()


def test_momentum_is_carried_only_if_asked(tiny_model):
    def outcome(memory, **update):
        training = lesson_of(tiny_model, [], optimiser="sgd", **update)
        training.memory.update(memory)
        return train(training, ProgressCallback())

    first = outcome({}, keep_momentum=True)
    assert outcome({}).memory == {}
    assert not np.allclose(
        outcome(first.memory, keep_momentum=True).shared["weights"], first.shared["weights"]
    )
