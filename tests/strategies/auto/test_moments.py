"""The moment head, on synthetic features."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pytest
from helpers import play

from fewfed.common.portable.head import apply_head, softmax
from fewfed.common.protocol.auto import SumClasses
from fewfed.common.protocol.model import Parameters
from fewfed.common.protocol.payload import Arrays, Payload
from fewfed.common.stats.moments import Block, class_sums, feature_moments, pack, unpack
from fewfed.strategies.auto import discriminant, fit
from fewfed.strategies.auto.moments import Moments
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


def run(fleet: Block | Callable[[int], Fleet], classes: int = 3, resume: bool = False, sent=None) -> fit.Fit:
    present = (lambda _: {"only": [fleet]}) if isinstance(fleet, Block) else fleet
    prompted = any(block.z is not None for blocks in present(0).values() for block in blocks)
    stage, state = Moments(classes, prompted=prompted), State(Parameters())

    def answer(query, name):
        payload = (reply := sums(query.request, here[name], classes)).payload()
        (sent if sent is not None else []).append(payload.size_bytes)
        return reply.from_arrays(payload.arrays, {key: each.shape for key, each in reply.arrays().items()})

    while not stage.finished(state):
        here = present(state.round)
        state, _ = play(stage.round(state.but(clients=dict.fromkeys(here, ClientInfo()))), answer)
        packed = Payload.from_bytes(state.packed().to_bytes())
        state = State.unpacked(packed.fields, packed.arrays, state.ref) if resume else state
    return state.recall(fit.Fit)


def logits(head: Arrays, block: Block) -> np.ndarray:
    return apply_head(
        head, np.zeros((len(block.x), len(head["head_bias"]))) if block.z is None else block.z, block.x
    )


def accuracy(head: Arrays, block: Block, truth: np.ndarray) -> float:
    return float((logits(head, block).argmax(axis=1) == truth).mean())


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
    linear = memory.candidates[-1, -1]
    found = (block.x - memory.centre) @ memory.projection @ linear[:-1] + linear[-1]
    np.testing.assert_allclose(softmax(found), softmax(expected), atol=1e-4)


@pytest.mark.parametrize("prompt", [1.5, None])
def test_self_training_beats_gold_only(prompt: float | None) -> None:
    block, truth = world(labels=15, prompt=prompt, width=80)
    memory = run(block)
    assert (
        accuracy(fit.head(memory), block, truth) > accuracy(fit.gold_only_head(memory), block, truth) + 0.03
    )
    assert memory.exchanges == 6


def test_guard_drops_a_misleading_prompt() -> None:
    block, truth = world(labels=64, prompt=-3.0)
    memory = run(block)
    head = fit.head(memory)
    assert head["prompt_weight"] < 0.1
    assert accuracy(head, block, truth) > accuracy(fit.gold_only_head(memory), block, truth) - 0.02


def test_guard_drops_useless_features() -> None:
    block, truth = world(rows=2000, labels=64, prompt=2.0, gap=0.0)
    assert block.z is not None
    assert accuracy(fit.head(run(block)), block, truth) > (block.z.argmax(axis=1) == truth).mean() - 0.02


def test_fifty_skewed_noisy_devices_agree_with_one() -> None:
    block, truth = world()
    noise = 1 + 0.01 * np.random.default_rng(1).normal(size=block.x.shape)
    noisy = replace(block, x=(block.x * noise).astype(np.float32))
    parts = np.split(np.argsort(truth), np.r_[0, 1, np.linspace(5, 700, 47).astype(int)])
    alone = logits(fit.head(run(block)), block)
    exact = run(lambda _: {str(i): [take(block, part)] for i, part in enumerate(parts)})
    np.testing.assert_allclose(softmax(logits(fit.head(exact), block)), softmax(alone), atol=1e-3)
    rough = run(lambda _: {str(i): [take(noisy, part)] for i, part in enumerate(parts)})
    assert accuracy(fit.head(rough), block, alone.argmax(axis=1)) >= 0.995


def test_offsets_and_constant_features_change_nothing() -> None:
    block, _ = world()
    moved = replace(block, x=np.hstack([block.x + 1e5, np.full((900, 2), [0, 1e6 / 3])]).astype(np.float32))
    memory = run(moved)
    assert accuracy(fit.head(memory), moved, logits(fit.head(run(block)), block).argmax(axis=1)) > 0.99
    assert not memory.projection[-2:].any()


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
        assert memory.projection.any(axis=1).tolist() == [False] * 9 + [True] * (width - 9)
        return softmax(logits(fit.head(memory), block))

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
    assert accuracy(fit.head(run(take(block, slice(40)))), block, truth) > 0.85


def test_shares_are_estimated() -> None:
    block, truth = world(labels=64, shares=(0.8, 0.15, 0.05))
    shares = run(block).shares
    np.testing.assert_allclose(shares, np.bincount(truth) / len(truth), atol=0.04)


def test_prompt_seeds_a_class_without_gold() -> None:
    block, truth = world()
    block = replace(block, gold=np.where(block.gold == 2, -1, block.gold))
    assert accuracy(fit.head(run(block)), take(block, truth == 2), truth[truth == 2]) > 0.7
    bare = replace(block, z=None)
    assert (logits(fit.head(run(bare)), bare).argmax(axis=1) != 2).all()


def test_no_gold_labels() -> None:
    block, truth = world(labels=0)
    memory = run(block)
    assert block.z is not None
    assert accuracy(fit.head(memory), block, truth) >= (block.z.argmax(axis=1) == truth).mean()
    assert fit.estimate(memory) is None and not fit.gold_only_head(memory)
    assert not fit.head(run(replace(block, z=None)))
    assert not fit.head(run(lambda _: {"empty": []}))


@pytest.mark.parametrize("prompt", [1.5, None])
@pytest.mark.parametrize("absent", [(), (0,), (0, 1, 2), (3,), (5,), (0, 1, 2, 3, 4)])
def test_label_holder_may_miss_exchanges(absent: tuple[int, ...], prompt: float | None) -> None:
    block, truth = world(prompt=prompt)
    pool, client = {"pool": [take(block, slice(40, None))]}, {"holder": [take(block, slice(40))]}
    memory = run(lambda step: pool if step in absent else pool | client)
    estimate = fit.estimate(memory)
    assert estimate is not None and estimate.labels == 40
    # Labels that come only in the last pass leave no time for self-training to be checked.
    reference = fit.gold_only_head if len(absent) == 5 else fit.head
    assert accuracy(fit.head(memory), block, truth) > accuracy(reference(run(block)), block, truth) - 0.04


def test_rows_gained_later_are_folded_in() -> None:
    block, truth = world()
    early = take(block, truth < 2)
    memory = run(lambda step: {"a": [early if step < 3 else block]})
    shares = memory.shares
    assert shares[2] == pytest.approx((truth == 2).mean(), abs=0.05)
    assert memory.gold[-1, :, -1].sum() == 40


def test_resumed_equals_uninterrupted() -> None:
    block, _ = world()
    assert (logits(fit.head(run(block, resume=True)), block) == logits(fit.head(run(block)), block)).all()


def test_held_out_head_ignores_folds_0_and_1() -> None:
    block, truth = world(rows=200, labels=200, width=90, gap=6.0, prompt=None)
    # Only the hidden folds hold the third class, so only a leak could teach it.
    block = replace(block, fold=np.where(truth == 2, block.fold % 2, block.fold))
    memory = run(block)
    assert accuracy(fit.head(memory), block, truth) > 0.9
    assert (logits(fit.held_out_head(memory), block).argmax(axis=1) != 2).all()


def test_interval_covers_and_confidence_is_calibrated() -> None:
    covered, gaps = 0, []
    for seed in range(12):
        block, truth = world(labels=64, gap=1.2, prompt=0.7, width=12, seed=seed)
        memory = run(block)
        rest = take(block, slice(64, None))
        actual, estimate = accuracy(fit.head(memory), rest, truth[64:]), fit.estimate(memory)
        assert estimate is not None and estimate.high - estimate.low < 0.25
        covered += estimate.low <= actual <= estimate.high
        gaps.append(softmax(logits(fit.head(memory), rest)).max(axis=1).mean() - actual)
    assert covered >= 10
    assert abs(np.mean(gaps)) < 0.04


@pytest.mark.parametrize(("classes", "width", "limit_bytes"), [(4, 1536, 11e6), (100, 256, 8e6)])
def test_upload_is_bounded(classes: int, width: int, limit_bytes: float) -> None:
    block, truth = world(400, 200, (1 / classes,) * classes, width, gap=8.0)
    memory = run(block, classes, sent=(sent := []))
    assert sum(sent) < limit_bytes
    assert accuracy(fit.head(memory), block, truth) > 0.75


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
    head, stretched = fit.head(run(block)), replace(block, x=2 * block.x - block.x.mean(axis=0))
    assert np.allclose(logits(head, block), logits(head, stretched), atol=1e-3) == (width == 300)
