import numpy as np
import pytest

from fewfed.common.stats import doubt


def world(rows=64, width=200, classes=4):
    """More features than rows, so that a fitted model would repeat any label."""
    random = np.random.default_rng(0)
    truth, means = np.arange(rows) % classes, 0.4 * random.normal(size=(classes, width))
    labels = np.concatenate([(truth[:6] + 1) % classes, truth[6:]])
    return means[truth] + random.normal(size=(rows, width)), labels, truth, means


def most_doubted(probabilities, labels, count=6):
    return set(np.argsort(probabilities[np.arange(len(labels)), labels])[:count].tolist())


def test_the_closed_form_is_that_of_refitting_without_each_row():
    features, labels, _, _ = world(rows=20, width=30)
    rows, targets = doubt._scaled(features), np.eye(4)[labels]
    for penalty, found in zip(doubt._PENALTIES, doubt._left_out(features, targets), strict=True):
        for at in range(len(rows)):
            x, y = np.delete(rows, at, 0), np.delete(targets, at, 0)
            centred = x - x.mean(axis=0)
            weights = np.linalg.solve(centred.T @ centred + penalty * np.eye(30), centred.T @ y)
            assert found[at] == pytest.approx(y.mean(axis=0) + (rows[at] - x.mean(axis=0)) @ weights)


def test_wrong_labels_come_first_with_their_true_class():
    features, labels, truth, _ = world()
    found = doubt.held_out_probabilities(features, labels, 4)
    assert most_doubted(found, labels) == set(range(6)) and (found.argmax(axis=1) == truth).all()


def test_copies_of_a_wrong_row_do_not_vouch_for_it():
    features, labels, _, _ = world()
    rows = [*range(64), 0, 0]
    found = doubt.held_out_probabilities(features[rows], labels[rows], 4)
    assert most_doubted(found, labels[rows], 8) == {*range(6), 64, 65}


def test_a_prior_counts_as_far_as_the_labels_bear_it_out():
    features, labels, truth, means = world()
    noise, names = np.random.default_rng(1).normal(size=features.shape), doubt.name_logits(features, means)
    assert most_doubted(doubt.held_out_probabilities(noise, labels, 4, [names]), labels) == set(range(6))
    misled = doubt.held_out_probabilities(features, labels, 4, [9 * np.eye(4)[(truth + 2) % 4]])
    assert most_doubted(misled, labels) == set(range(6))


@pytest.mark.parametrize("labels", [[0], [0, 0], [0, 1], [1, 1, 1]])
def test_very_few_or_equal_rows_still_get_probabilities(labels):
    found = doubt.held_out_probabilities(np.ones((len(labels), 5)), np.array(labels), 3)
    assert found.sum(axis=1) == pytest.approx(1)


def test_a_mistyped_number_is_furthest_from_its_guess():
    features = np.random.default_rng(0).normal(size=(80, 20))
    values = features[:, 0] + 5 * (np.arange(80) == 7)
    assert abs(doubt.held_out_values(features, values) - values).argmax() == 7
