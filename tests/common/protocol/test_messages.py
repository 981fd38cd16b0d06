import subprocess
import sys

import numpy as np
import pytest

from fewfed.common.protocol.fes import CentreSums, Sketch
from fewfed.common.protocol.message import read_request
from fewfed.common.protocol.payload import Payload
from fewfed.common.protocol.scaling import ChannelSums
from fewfed.common.stats.spread import exact_sums, mean_and_spread, spread_sums


def test_a_request_travels_beside_its_model():
    sent = Sketch(pools=["a"], hold_out=True, means=np.ones(1), scale=np.zeros(1))
    request, model = read_request(Payload.from_bytes(sent.payload({"weights": np.ones(1)}).to_bytes()))
    assert request == sent and list(model) == ["weights"]


def test_a_reply_is_sent_in_its_declared_precision_and_its_zeros_not_at_all():
    payload = CentreSums(counts=np.array([1.0, 2.0]), logits=np.zeros((2, 2))).payload()
    assert {name: array.dtype for name, array in payload.arrays.items()} == {"counts": np.float32}
    total = CentreSums.total([payload.arrays] * 2, CentreSums.layout({"classes": 2, "width": 3}))
    assert (total.counts.tolist(), total.gold_features.tolist()) == ([2, 4], [[0] * 3] * 2)


@pytest.mark.parametrize(("mean", "spread"), [(1.7e15, 30), (-1.7e9, 1e-3), (3e37, 1e36), (1e-30, 1e-32)])
def test_a_thousand_devices_sums_keep_a_small_spread_beside_a_large_mean(mean, spread):
    values = mean + spread * np.random.default_rng(0).standard_normal((1000, 1, 3))
    parts = (
        dict(zip(["counts", "sums", "squares"], exact_sums(spread_sums(own)), strict=True)) for own in values
    )
    total = ChannelSums.total(parts, ChannelSums.layout({"channels": 1}))
    found = mean_and_spread(total.counts, total.sums, total.squares).ravel()
    assert found == pytest.approx([values.mean(), (values - mean).std()], rel=1e-3, abs=0)


def test_a_device_that_never_trains_and_the_stages_need_neither_torch_nor_flower():
    handlers = [f"client.handlers.{name}" for name in ("auto", "fes", "scaling", "serving", "validation")]
    imports = "; ".join(f"import fewfed.{name}" for name in ["client.device", "strategies.method", *handlers])
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update(torch=None, flwr=None); {imports}"],
        check=True,
    )
