import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from helpers import play, update_to
from hypothesis import given
from hypothesis import strategies as st

from fewfed import flower
from fewfed.common.flower.grid import InlineGrid
from fewfed.common.protocol.model import Parameters
from fewfed.common.recipe.schema import Levels
from fewfed.strategies.core.averaging import Averaging
from fewfed.strategies.core.state import ClientInfo, State
from fewfed.strategies.life.layers import Level, apportioned, averaged, by_ratios, deepest_fit, layer_of
from fewfed.strategies.life.life import Life
from fewfed.strategies.life.stage import Inclusive, Places

DEPTHS = [12, 8, 4]
# A value per layer, then the head. Only the order of the names' numbers tells layer 1 from layer 11.
LEVELS = [
    Level(depth, dict.fromkeys([*(f"layer.{at}.bias" for at in range(depth)), "head"], 1)) for depth in DEPTHS
]
KEYS = ["weights", "level.8", "level.4"]


def state_of(values, devices=3):
    model = {
        key: np.full(depth + 1, float(value)) for key, depth, value in zip(KEYS, DEPTHS, values, strict=True)
    }
    return State(
        Parameters(model), {f"d{at}": ClientInfo(gold=5, flops_per_s=99 - at) for at in range(devices)}
    )


def stage_of(kind=Life, devices=9, **settings):
    settings = {"depths": DEPTHS, "ratios": [1, 1, 1], "share": 0, "period": 1} | settings
    return kind(9, Averaging(devices), Levels(**settings), LEVELS)


def unchanged(query, name):
    return update_to(query, query.request.start(query.model), 5)


@pytest.mark.parametrize(
    ("stage", "shared"),
    [(stage_of(), [9, 4.5, 4.5]), (stage_of(order="up"), [7.5, 7.5, 3]), (stage_of(Inclusive), [6, 6, 6])],
)
def test_shared_layers_mix_and_top_layers_and_heads_do_not(stage, shared):
    model = play(stage.round(state_of([12, 6, 0])), unchanged)[0].model
    assert [model[key][1] for key in KEYS] == shared
    assert [model[key][-2:].tolist() for key in KEYS] == [[12, 12], [6, 6], [0, 0]]
    assert model["weights"][3:11].tolist() == [9] * 4 + [12] * 4


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3))
def test_mixing_conserves_the_weighted_sum(counts):
    random, counts = np.random.default_rng(0), dict(zip(DEPTHS, counts, strict=True))
    before = {depth: random.standard_normal(depth + 1) for depth in DEPTHS}
    after = averaged(averaged(before, LEVELS[:2], counts), LEVELS[1:], counts)
    assert sum(counts[at] * (after[at][:3] - before[at][:3]) for at in DEPTHS) == pytest.approx(np.zeros(3))


def test_layers_are_matched_by_their_whole_number():
    names = [
        "model.encoder.layer.11.output.dense.bias",
        "layer.1.ffn.lin2.bias",
        "head.bias",
        "ffn.lin1.bias",
    ]
    assert list(map(layer_of, names)) == [11, 1, None, None]


def test_without_leading_or_mixing_each_level_is_plain_fedavg():
    def answer(query, name):
        number = int(name[1:])
        return update_to(query, query.model.weights + number, number + 1)

    state, exchanges = play(stage_of(period=0).round(state_of([0, 0, 0], devices=9)), answer)
    expected = [np.average(range(at, at + 3), weights=range(at + 1, at + 4)) for at in (0, 3, 6)]
    assert [state.model[key][0] for key in KEYS] == pytest.approx(expected) and len(exchanges) == 3


def test_inclusivefl_hands_the_mean_of_the_upper_layers_update_down():
    def answer(query, name):
        weights = query.model.weights
        return update_to(query, weights + np.arange(len(weights)), 5)

    stage, state = stage_of(Inclusive), state_of([0, 0, 0])
    for _ in range(2):
        state, _ = play(stage.round(state), answer)
    # The top layer of 8 moves by 7 a round, and layers 7 to 11 of the level above by 9 on average.
    assert state.model["level.8"][7:].tolist() == pytest.approx([0.8 * 7 + (0.8 * 7 + 0.2 * 9), 16])


def test_a_leader_that_drops_out_is_replaced_within_the_round():
    def answer(query, name):
        if query.request.verb == "train":
            return unchanged(query, name)
        teacher, student = query.model.weights, query.request.student
        return None if name == "d0" else update_to(query, 0 * student + teacher[0] + 1, 2)

    state, exchanges = play(stage_of(share=0.3, period=0).round(state_of([10, 0, 0], devices=6)), answer)
    assert [list(each.snapshots) for each in exchanges[3:]] == [["d0"], ["d1"], ["d2"]]
    assert state.figures.leaders == {"8": ["d1"], "4": ["d2"]}
    assert [state.model[key][0] for key in KEYS] == [10, 11, 12]  # the second pair sees the first's result


def test_after_the_last_round_leaders_teach_the_shallowest_level_in_turn():
    def answer(query, name):
        if "variants" not in query.request.settings():
            return unchanged(query, name)
        student = query.request.student
        return None if name == "d6" else update_to(query, 10 * student + int(name[1:]), 2)

    def smallest(round, **settings):
        state = state_of([0, 0, 0], devices=15).but(round=round)
        state, exchanges = play(stage_of(devices=15, **{"share": 0.3} | settings).round(state), answer)
        assert not state.model["level.8"].any()
        turns = [each.request.progress for each in exchanges if "variants" in each.request.settings()]
        return state.model["level.4"][0], turns

    # d5 and d6 have 8 layers, d0 and d1 have 12, and d6 fails.
    assert smallest(8, relay=2) == (501, [0, 0.25, 0.5, 0.75])
    assert smallest(7) == smallest(8, relay=0) == smallest(8, share=0) == (0, [])


def test_every_level_is_sampled_in_every_round():
    assert apportioned(26, [1, 6, 19]) == [1, 6, 19]
    state, queries = play(stage_of(devices=4, ratios=[1, 6, 19]).round(state_of([0, 0, 0], 26)), unchanged)
    places = state.recall(Places).depths
    assert [[places[name] for name in each.snapshots] for each in queries] == [[12], [8], [4, 4]]
    assert [each.ref.depth for each in queries] == DEPTHS


def test_a_newcomer_moves_nobody():
    clients = {name: ClientInfo(flops_per_s=speed) for name, speed in {"a": 1, "b": 3, "c": 2}.items()}
    places = by_ratios(clients, {}, DEPTHS, [1, 1, 2])
    assert places == {"b": 12, "c": 8, "a": 4}
    assert by_ratios(clients | {"d": ClientInfo(flops_per_s=9)}, places, DEPTHS, [1, 1, 2]) == places | {
        "d": 4
    }


@pytest.mark.parametrize(
    ("memory", "speed", "depth"), [(9e9, 99, 12), (1.3e9, 99, 8), (9e9, 17, 8), (1, 1, 4)]
)
def test_a_device_gets_the_deepest_level_that_fits(memory, speed, depth):
    levels = [Level(each, {}, each * 1e8, each) for each in DEPTHS]
    assert deepest_fit(ClientInfo(memory_bytes=memory, flops_per_s=speed), levels, 0.5) == depth


def test_life_under_stock_start_with_an_ordinary_client():
    app = ClientApp()

    @app.train()
    def train(message, context):
        leading = message.content["config"]["verb"] == "lead"
        arrays = message.content["student" if leading else "arrays"]
        moved = ArrayRecord(
            {name: Array(each.numpy() + (10 if leading else 1)) for name, each in arrays.items()}
        )
        return Message(
            RecordDict({"arrays": moved, "metrics": MetricRecord({"num-examples": 1})}), reply_to=message
        )

    grid = InlineGrid(
        [lambda sent: app(sent, Context(1, sent.metadata.dst_node_id, {}, RecordDict(), {}))] * 3
    )
    life = flower.Life(
        {each.depth: ArrayRecord({name: Array(np.zeros(1)) for name in each.sizes}) for each in LEVELS},
        period=0,
    )
    arrays = life.start(grid, life.initial_arrays, num_rounds=6).arrays  # three exchanges a round
    assert [arrays[f"{depth}/head"].numpy()[0] for depth in DEPTHS] == [2, 22, 22]
