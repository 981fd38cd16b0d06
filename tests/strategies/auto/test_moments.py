"""The moment head, on synthetic features."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytest
from helpers import play

from fewfed.common.models.ref import ModelRef
from fewfed.common.portable.head import apply_head, softmax
from fewfed.common.protocol.auto import ScoreBlends, SumClasses
from fewfed.common.protocol.familiar import CountDistances, SumByClass
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.stats.familiar import distance_histogram, raw_class_sums
from fewfed.common.stats.measures import wilson
from fewfed.common.stats.moments import (
    Block,
    blend_scores,
    class_sums,
    feature_moments,
    held_out_logits,
    pack,
    unpack,
)
from fewfed.strategies.auto import discriminant
from fewfed.strategies.auto.moments import Moments
from fewfed.strategies.auto.names import Member
from fewfed.strategies.core.state import ClientInfo, State

Fleet = dict[str, list[Block]]


def world(
    rows: int = 900,
    labels: int = 40,
    shares: tuple[float, ...] = (1 / 3,) * 3,
    width: int = 30,
    prompt: float | None = 1.5,
    gap: float = 3.0,
    seed: int = 0,
) -> tuple[Block, np.ndarray]:
    """Gaussian classes whose first rows are labelled, and the true classes."""
    rng = np.random.default_rng(seed)
    classes = len(shares)
    truth = rng.choice(classes, rows, p=shares)
    x = gap * rng.normal(size=(classes, width))[truth] / np.sqrt(width) + rng.normal(size=(rows, width))
    z = None if prompt is None else prompt * np.eye(classes)[truth] + rng.normal(size=(rows, classes))
    gold = np.where(np.arange(rows) < labels, truth, -1)
    return Block(x.astype(np.float32), z, gold, rng.integers(0, 8, rows)), truth


def take(block: Block, rows: np.ndarray | slice) -> Block:
    return Block(
        block.x[rows], None if block.z is None else block.z[rows], block.gold[rows], block.fold[rows]
    )


def sums(request, blocks: list[Block], classes: int = 3):
    return (
        class_sums(request, blocks) if isinstance(request, SumClasses) else feature_moments(blocks, classes)
    )


@dataclass
class Fitted:
    stage: Moments
    state: State

    head = property(lambda self: self.state.model.head)
    gold_only = property(lambda self: self.stage.gold_only(self.state))
    findings = property(lambda self: self.stage.findings(self.state))
    track = property(lambda self: self.stage.fits(self.state)[0][-1])


def run(fleet: Block | Callable[[int], Fleet], classes=3, resume=False, sent=None, members=None) -> Fitted:
    """With several members, a device holds one block for each."""
    present = (lambda _: {"only": [fleet]}) if isinstance(fleet, Block) else fleet
    prompted = any(block.z is not None for blocks in present(0).values() for block in blocks)
    stage, state = Moments(classes, members or [Member(prompted)]), State(Parameters())

    def answer(query, name):
        request, blocks = query.request, here[name]
        if isinstance(request, ScoreBlends):
            gold = [take(block, block.gold >= 0) for block in blocks if (block.gold >= 0).any()]
            each = [held_out_logits(panel, [own]) for panel, own in zip(request.panels, gold, strict=False)]
            reply = blend_scores(request.blends, [(np.concatenate(each), gold[0].gold)] if gold else [])
        elif isinstance(request, SumByClass):
            reply = (
                raw_class_sums(query.model, blocks[:1], classes, blocks[0].x.shape[1])
                if blocks
                else request.reply()
            )
        elif isinstance(request, CountDistances):
            reply = distance_histogram(query.model, blocks[:1], np.array(request.counts))
        else:
            reply = sums(request, blocks[int(query.ref.fingerprint or 0) :][:1], classes)
        payload = reply.payload()
        (sent if sent is not None else []).append(payload.size_bytes)
        return reply.from_arrays(payload.arrays, {key: each.shape for key, each in reply.arrays().items()})

    while not stage.finished(state):
        here = present(state.round)
        state, _ = play(stage.round(state.but(clients=dict.fromkeys(here, ClientInfo()))), answer)
        packed = Payload.from_bytes(state.packed().to_bytes())
        state = State.unpacked(packed.fields, packed.arrays, state.ref) if resume else state
    return Fitted(stage, state)


def logits(head: Arrays, block: Block) -> np.ndarray:
    return apply_head(
        head, np.zeros((len(block.x), len(head["head_bias"]))) if block.z is None else block.z, block.x
    )


def accuracy(head: Arrays, block: Block, truth: np.ndarray) -> float:
    return float((logits(head, block).argmax(axis=1) == truth).mean())


def names_of(block: Block, truth: np.ndarray, classes: int = 3, noise: float = 0.3) -> np.ndarray:
    """Near each class's mean, and all off to one side, as short texts are from long ones."""
    means = np.stack(
        [block.x[truth == each].sum(axis=0) / max(1, sum(truth == each)) for each in range(classes)]
    )
    return means + noise * np.random.default_rng(5).normal(size=means.shape) + 7


def test_pack_round_trip() -> None:
    matrix = np.array([[1.0, 2, 3], [2, 4, 5], [3, 5, 6]])
    assert pack(matrix).tolist() == [1, 2, 3, 4, 5, 6]
    assert (unpack(pack(matrix)) == matrix).all()


def test_discriminant_matches_a_central_oracle() -> None:
    block, truth = world(rows=300, labels=300, width=6)
    memory = run(block)
    f = (block.x - block.x.mean(axis=0)) / block.x.std(axis=0)
    means = np.stack([f[truth == c].mean(axis=0) for c in range(3)])
    within = sum(np.outer(gap, gap) for gap in f - means[truth]) / len(f)
    shrinkage = discriminant.TAUGHT_SHRINKAGES[-1]
    precision = np.linalg.inv((1 - shrinkage) * within + shrinkage * np.trace(within) / 6 * np.eye(6))
    expected = np.array([[-(row - m) @ precision @ (row - m) / 2 for m in means] for row in f])
    linear = memory.track.candidates[-1, -1]
    found = (block.x - memory.track.centre) @ memory.track.projection @ linear[:-1] + linear[-1]
    np.testing.assert_allclose(softmax(found), softmax(expected), atol=1e-4)


@pytest.mark.parametrize("prompt", [1.5, None])
def test_self_training_beats_gold_only(prompt: float | None) -> None:
    block, truth = world(labels=15, prompt=prompt, width=80)
    memory = run(block)
    assert accuracy(memory.head, block, truth) > accuracy(memory.gold_only, block, truth) + 0.03
    assert memory.track.exchanges == 6


def test_guard_drops_a_misleading_prompt() -> None:
    block, truth = world(labels=64, prompt=-3.0)
    memory = run(block)
    head = memory.head
    assert head["prompt_weight"] < 0.1
    assert accuracy(head, block, truth) > accuracy(memory.gold_only, block, truth) - 0.02


def test_guard_drops_useless_features() -> None:
    block, truth = world(rows=2000, labels=64, prompt=2.0, gap=0.0)
    assert block.z is not None
    assert accuracy(run(block).head, block, truth) > (block.z.argmax(axis=1) == truth).mean() - 0.02


def test_fifty_skewed_noisy_devices_agree_with_one() -> None:
    block, truth = world()
    noise = 1 + 0.01 * np.random.default_rng(1).normal(size=block.x.shape)
    noisy = replace(block, x=(block.x * noise).astype(np.float32))
    parts = np.split(np.argsort(truth), np.r_[0, 1, np.linspace(5, 700, 47).astype(int)])
    alone = logits(run(block).head, block)
    exact = run(lambda _: {str(i): [take(block, part)] for i, part in enumerate(parts)})
    np.testing.assert_allclose(softmax(logits(exact.head, block)), softmax(alone), atol=1e-3)
    rough = run(lambda _: {str(i): [take(noisy, part)] for i, part in enumerate(parts)})
    assert accuracy(rough.head, block, alone.argmax(axis=1)) >= 0.995


def test_offsets_and_constant_features_change_nothing() -> None:
    block, _ = world()
    moved = replace(block, x=np.hstack([block.x + 1e5, np.full((900, 2), [0, 1e6 / 3])]).astype(np.float32))
    memory = run(moved)
    assert accuracy(memory.head, moved, logits(run(block).head, block).argmax(axis=1)) > 0.99
    assert not memory.track.projection[-2:].any()


@pytest.mark.parametrize("seed", range(8))
def test_no_split_changes_the_head_whatever_the_features_scales(seed: int) -> None:
    rng = np.random.default_rng(seed)
    rows, width = [(200, 20), (20, 270)][seed % 4 == 3]
    block, _ = world(rows + 100, 20, width=width, prompt=[1.5, None][seed % 2], seed=seed)
    dead, near_the_floor = [0, 0, 1e-32, 1e-32, 1e-25, 1e-8], [2e-5, 4e-5, 8e-5]
    scales = np.r_[dead, near_the_floor, 1e-3, 1e25, 10 ** rng.uniform(-2, 12, width - 11)]
    offsets = np.r_[0, 1e6 / 3, np.zeros(9), scales[11:] * rng.choice([0, 1, 1e3], width - 11)]
    block = replace(block, x=(block.x * scales + offsets).astype(np.float32))

    def probabilities(devices: int) -> np.ndarray:
        parts = np.array_split(rng.permutation(rows), devices)
        memory = run(lambda _: {str(at): [take(block, part)] for at, part in enumerate(parts)})
        assert memory.track.projection.any(axis=1).tolist() == [False] * 9 + [True] * (width - 9)
        return softmax(logits(memory.head, block))

    alone = probabilities(1)
    for devices in (2, 3, 10):
        np.testing.assert_allclose(probabilities(devices), alone, atol=1e-3)


def test_devices_moments_add_up() -> None:
    block, _ = world(rows=50)
    whole, first, rest = (
        feature_moments([take(block, slice(*ends))], 3).arrays() for ends in [(50,), (7,), (7, 50)]
    )
    for name in whole.keys() - {"devices"}:
        np.testing.assert_allclose(first[name] + rest[name], whole[name], rtol=1e-10)


def test_more_features_than_examples() -> None:
    block, truth = world(rows=340, labels=20, width=300, gap=6.0, prompt=None)
    assert accuracy(run(take(block, slice(40))).head, block, truth) > 0.85


def test_shares_are_estimated() -> None:
    block, truth = world(labels=64, shares=(0.8, 0.15, 0.05))
    shares = run(block).findings["class_shares"]
    np.testing.assert_allclose(shares, np.bincount(truth) / len(truth), atol=0.04)


def test_prompt_seeds_a_class_without_gold() -> None:
    block, truth = world()
    block = replace(block, gold=np.where(block.gold == 2, -1, block.gold))
    assert accuracy(run(block).head, take(block, truth == 2), truth[truth == 2]) > 0.7
    bare = replace(block, z=None)
    assert (logits(run(bare).head, bare).argmax(axis=1) != 2).all()


def test_no_gold_labels() -> None:
    block, truth = world(labels=0)
    memory = run(block)
    assert block.z is not None
    assert accuracy(memory.head, block, truth) >= (block.z.argmax(axis=1) == truth).mean()
    assert memory.findings["estimated_accuracy"] is None and not memory.gold_only
    assert not run(replace(block, z=None)).head
    assert not run(lambda _: {"empty": []}).head


@pytest.mark.parametrize("prompt", [1.5, None])
@pytest.mark.parametrize("absent", [(), (0,), (0, 1, 2), (3,), (5,), (0, 1, 2, 3, 4)])
def test_label_holder_may_miss_exchanges(absent: tuple[int, ...], prompt: float | None) -> None:
    block, truth = world(prompt=prompt)
    pool, client = {"pool": [take(block, slice(40, None))]}, {"holder": [take(block, slice(40))]}
    memory = run(lambda step: pool if step in absent else pool | client)
    low, high = memory.findings["estimated_accuracy_interval"]
    assert (low, high) == pytest.approx(wilson(memory.findings["estimated_accuracy"], 40))
    # Labels that come only in the last pass leave no time for self-training to be checked.
    reference = run(block).gold_only if len(absent) == 5 else run(block).head
    assert accuracy(memory.head, block, truth) > accuracy(reference, block, truth) - 0.04


def test_rows_gained_later_are_folded_in() -> None:
    block, truth = world()
    early = take(block, truth < 2)
    memory = run(lambda step: {"a": [early if step < 3 else block]})
    shares = memory.findings["class_shares"]
    assert shares[2] == pytest.approx((truth == 2).mean(), abs=0.05)
    assert memory.track.gold[-1, :, -1].sum() == 40


def test_resumed_equals_uninterrupted() -> None:
    block, _ = world()
    assert (logits(run(block, resume=True).head, block) == logits(run(block).head, block)).all()


def test_held_out_head_ignores_folds_0_and_1() -> None:
    block, truth = world(rows=200, labels=200, width=90, gap=6.0, prompt=None)
    # Only the hidden folds hold the third class, so only a leak could teach it.
    block = replace(block, fold=np.where(truth == 2, block.fold % 2, block.fold))
    memory = run(block)
    assert accuracy(memory.head, block, truth) > 0.9
    assert (logits(memory.state.unfitted, block).argmax(axis=1) != 2).all()


def test_interval_covers_and_confidence_is_calibrated() -> None:
    covered, gaps = 0, []
    for seed in range(12):
        block, truth = world(labels=64, gap=1.2, prompt=0.7, width=12, seed=seed)
        memory = run(block)
        rest = take(block, slice(64, None))
        actual, estimate = accuracy(memory.head, rest, truth[64:]), memory.findings
        low, high = estimate["estimated_accuracy_interval"]
        assert high - low < 0.25
        covered += low <= actual <= high
        gaps.append(softmax(logits(memory.head, rest)).max(axis=1).mean() - actual)
    assert covered >= 10
    assert abs(np.mean(gaps)) < 0.04


@pytest.mark.parametrize(
    ("classes", "width", "prompt", "limit_bytes"),
    [(4, 1536, 1.5, 11e6), (100, 256, 1.5, 11e6), (100, 256, None, 8.3e6)],
)
def test_upload_is_bounded(classes: int, width: int, prompt: float | None, limit_bytes: float) -> None:
    block, truth = world(400, 200, (1 / classes,) * classes, width, prompt, gap=8.0)
    member = Member(prompted=True) if prompt else Member(names=names_of(block, truth, classes))
    memory = run(block, classes, sent=(sent := []), members=[member])
    assert sum(sent) < limit_bytes
    assert accuracy(memory.head, block, truth) > 0.75


def test_bad_blocks_are_refused() -> None:
    block, _ = world(rows=10)
    for bad, message in [
        (replace(block, x=block.x * np.nan), "NaN"),
        (replace(block, gold=block.gold + 3), "Gold labels"),
        (replace(block, fold=block.fold + 8), "Folds"),
        (replace(block, z=block.x), "Logits"),
    ]:
        with pytest.raises(ValueError, match=message):
            feature_moments([bad], 3)


@pytest.mark.parametrize("width", [5, 300])
def test_the_head_ignores_the_length_of_wide_features(width: int) -> None:
    block, _ = world(rows=60, labels=60, width=width, prompt=None)
    head, stretched = run(block).head, replace(block, x=2 * block.x - block.x.mean(axis=0))
    assert np.allclose(logits(head, block), logits(head, stretched), atol=1e-3) == (width == 300)


def named(block: Block, names: np.ndarray, **options) -> Fitted:
    return run(block, members=[Member(names=names)], **options)


@pytest.mark.parametrize("width", [40, 300])
def test_names_alone_make_a_model_that_needs_only_features(width: int) -> None:
    block, truth = world(labels=0, width=width, prompt=None, gap=4.0)
    memory = named(block, names_of(block, truth, noise=0.1))
    assert accuracy(memory.head, block, truth) > 0.95 and memory.head["prompt_weight"] == 0


def test_names_stand_in_for_a_class_without_labels() -> None:
    block, truth = world(prompt=None)
    block = replace(block, gold=np.where(block.gold == 2, -1, block.gold))
    assert (
        accuracy(named(block, names_of(block, truth)).head, take(block, truth == 2), truth[truth == 2]) > 0.8
    )


@pytest.mark.parametrize("wrong", [lambda names: np.roll(names, 1, axis=0), np.ones_like])
def test_misleading_or_identical_names_cost_nothing(wrong: Callable) -> None:
    losses = []
    for seed in range(3):
        block, truth = world(labels=30, width=80, prompt=None, gap=2.5, seed=seed)
        misled = named(block, wrong(names_of(block, truth)))
        losses.append(accuracy(run(block).head, block, truth) - accuracy(misled.head, block, truth))
    assert np.mean(losses) < 0.015


@pytest.mark.parametrize("prior", ["prompt", "names", None])
def test_classes_that_cut_across_the_clusters_do_as_well_as_their_labels_alone(prior: str | None) -> None:
    losses = []
    for seed in range(4):
        topics, topic = world(shares=(0.5, 0.5), width=30, prompt=3.0, gap=5.0, seed=seed)
        kinds, truth = world(labels=64, shares=(0.8, 0.2), width=6, prompt=None, gap=1.2, seed=seed + 9)
        block = replace(kinds, x=np.hstack([topics.x, kinds.x]), z=topics.z if prior == "prompt" else None)
        members = [Member(names=names_of(block, topic, 2))] if prior == "names" else None
        memory = run(block, 2, members=members)
        losses.append(accuracy(memory.gold_only, block, truth) - accuracy(memory.head, block, truth))
    assert np.mean(losses) < 0.01


def ensemble(second_gap: float, parts: int = 1, resume: bool = False) -> tuple[np.ndarray, list[float]]:
    """A named and a prompted member. The ensemble's logits, and the accuracies of it and of each alone."""
    first, truth = world(labels=64, prompt=None, gap=1.5)
    rng = np.random.default_rng(1)
    x = second_gap * np.eye(3, 12)[truth] + rng.normal(size=(900, 12))
    second = replace(first, x=x, z=second_gap / 2 * np.eye(3)[truth] + rng.normal(size=(900, 3)))
    members = [Member(names=names_of(first, truth)), Member(prompted=True, ref=ModelRef(fingerprint="1"))]
    shares = np.array_split(np.argsort(truth), parts)
    fleet = {str(at): [take(first, rows), take(second, rows)] for at, rows in enumerate(shares)}
    model = run(lambda _: fleet, members=members, resume=resume).state.model
    found = logits(model.member(0), first) + logits(model.member(1), second)
    alone = (
        accuracy(run(first, members=members[:1]).head, first, truth),
        accuracy(run(second).head, second, truth),
    )
    return found, [(found.argmax(axis=1) == truth).mean(), *alone]


def test_an_ensemble_beats_each_member_and_a_useless_one_costs_little() -> None:
    together, *alone = ensemble(1.5)[1]
    assert together > max(alone) + 0.03
    together, first, _ = ensemble(0.0)[1]
    assert together > first - 0.015


def test_an_ensemble_is_the_same_on_ten_skewed_devices_and_after_each_resume() -> None:
    np.testing.assert_allclose(
        softmax(ensemble(1.5, 10, resume=True)[0]), softmax(ensemble(1.5)[0]), atol=1e-3
    )
